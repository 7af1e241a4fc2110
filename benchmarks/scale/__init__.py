"""What large jobs need: many ranks, many pods, and the memory of large models."""
