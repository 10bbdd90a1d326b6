"""The files of a run folder: writing them safely, and reading a run's status from them. Nothing here needs torch."""
