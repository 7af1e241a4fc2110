"""How fast a job tokenizes and trains, beside its peers."""
