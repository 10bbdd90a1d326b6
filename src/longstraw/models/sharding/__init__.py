"""Sharding a model's weights and routed experts over the ranks."""
