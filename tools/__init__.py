"""Writes the generated files, and packages a release."""
