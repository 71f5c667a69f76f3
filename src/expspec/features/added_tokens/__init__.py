"""Tokens that are added to the vocabulary."""
