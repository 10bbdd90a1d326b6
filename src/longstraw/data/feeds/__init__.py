"""Feeds, which deal out the prompts of each batch of responses, and any that replace them."""
