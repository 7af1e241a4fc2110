"""Finds the files that a job's data is in, on a disk or on the hub."""
