"""Reads a file as a stream of rows, whatever its format."""
