"""Runs a user's script as `torchrun` would, and keeps its state where it can."""
