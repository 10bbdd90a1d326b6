"""Each kind of model before its weights load: how it is sized, loaded and saved."""
