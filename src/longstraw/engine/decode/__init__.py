"""The sample phase: decoding responses against the pages of their prompts."""
