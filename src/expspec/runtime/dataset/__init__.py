"""Preparing the data once: running `filter` and `map`, and writing memory-mapped Arrow files that jobs share."""
