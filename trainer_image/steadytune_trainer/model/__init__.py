"""The way of a weight: `base` finds it, `skeleton` makes room for it, `build` shards and loads it."""
