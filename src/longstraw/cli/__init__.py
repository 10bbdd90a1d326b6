"""The command line: one module a command. Settings are parsed and validated before torch is imported."""
