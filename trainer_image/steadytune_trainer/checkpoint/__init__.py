"""Saving without stopping: snapshot in memory, shard on disk, manifest once every rank is done."""
