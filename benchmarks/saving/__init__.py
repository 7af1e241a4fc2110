"""What snapshots, replicas and checkpoints cost while nothing fails."""
