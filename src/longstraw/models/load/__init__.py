"""Finding, loading and adapting a causal LM and its tokenizer."""
