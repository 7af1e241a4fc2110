"""Turns all rows into examples, and stores them with the run."""
