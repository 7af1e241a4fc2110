"""The base model's files: where they are, its tokenizer, and its weights."""
