"""Faster or smaller ways to compute what the stock layers do."""
