"""Scoring held-out rows with a live trainer."""
