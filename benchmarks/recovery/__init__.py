"""What a fault costs: the time to the next step, the steps lost, and the useful share of time."""
