"""Finds the newest intact snapshot or checkpoint, verifies it and loads it."""
