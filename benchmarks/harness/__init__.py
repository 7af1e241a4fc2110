"""What all benchmarks share: models and data, starting trainers, throttled disks, and summing up samples."""
