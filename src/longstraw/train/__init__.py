"""The training run: loop, optimizer, run folder and terminal."""
