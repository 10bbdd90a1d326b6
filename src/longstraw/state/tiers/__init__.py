"""The tiers that hold pages: the device, pinned host memory and disk."""
