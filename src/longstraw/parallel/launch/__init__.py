"""Starting ranks and bringing them together."""
