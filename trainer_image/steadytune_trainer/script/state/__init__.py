"""Turns any objects with a `state_dict` into the tensors that the checkpointer saves, and back."""
