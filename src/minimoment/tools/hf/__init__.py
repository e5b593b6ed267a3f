"""Building a transformers model from its config, without its weights."""
