"""Rows with images, and the `vision` section."""
