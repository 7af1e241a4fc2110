"""What a job will need, and what may go wrong, from its configuration and before any weight is read."""
