"""Findings as text, HTML and model cards."""
