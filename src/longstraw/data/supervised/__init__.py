"""The data of the objectives that learn from given rows: dialogues, running text and captioned images."""
