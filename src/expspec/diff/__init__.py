"""Comparing the settings of two specs."""
