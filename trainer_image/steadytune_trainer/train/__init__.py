"""One attempt on one rank. `loop.py` is the place to start reading."""
