"""The data of the supervised objectives: dialogues, running text and captioned images."""
