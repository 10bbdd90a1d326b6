"""Every use of a private name of torch, transformers or PEFT. `tests/compat/` holds the contract of each."""
