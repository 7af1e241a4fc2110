"""One agent runs on each node. It obeys a driver's orders, supervises the workers and reports."""
