"""The model: where it comes from, how it is sharded and fed, and how it leaves as an export."""
