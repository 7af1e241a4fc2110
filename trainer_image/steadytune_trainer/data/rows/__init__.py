"""Reads each row as a conversation or as plain text."""
