"""Turns a checkpoint into a Hugging Face model or adapter. It runs in one process, outside any collective."""
