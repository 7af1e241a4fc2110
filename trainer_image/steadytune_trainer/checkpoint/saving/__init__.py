"""Takes snapshots of a state, and has the agent replicate and write them. `checkpointer` is the way in."""
