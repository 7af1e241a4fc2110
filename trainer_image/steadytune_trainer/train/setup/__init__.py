"""The stages of an attempt before its first step."""
