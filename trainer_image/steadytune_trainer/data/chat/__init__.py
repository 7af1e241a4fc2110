"""Renders a conversation with the chat template, and finds the tokens to train."""
