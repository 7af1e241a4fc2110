"""Protects `transformers.Trainer` and its subclasses, in a script that knows nothing of it."""
