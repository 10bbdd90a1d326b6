"""The data pipeline: files become records (`tables`), records become rows (`parsing`), and rows become token ids."""
