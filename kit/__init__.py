"""One file that tests and measures steadytune on a GPU machine with no network. See docs/gpu-kit.md."""
