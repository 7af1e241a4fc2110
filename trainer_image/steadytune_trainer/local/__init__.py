"""The local driver of the recovery policy: `steadytune run`, with agent processes for pods."""
