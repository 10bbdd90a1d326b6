"""The command line. Arguments are parsed and settings are validated before torch is imported."""
