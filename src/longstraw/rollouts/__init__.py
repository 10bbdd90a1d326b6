"""Collecting scored responses to the prompts of a step."""
