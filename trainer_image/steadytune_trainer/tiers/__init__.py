"""The places of a shard: the agent's memory, a peer's memory and the volume. None of it needs torch."""
