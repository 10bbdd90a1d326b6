"""Saving weights in the formats that stock transformers and PEFT load."""
