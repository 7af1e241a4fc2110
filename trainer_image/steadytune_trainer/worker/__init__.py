"""One worker runs per rank. `loop.py` is the place to start reading."""
