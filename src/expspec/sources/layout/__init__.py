"""The ways in which a folder or repository lays out its splits."""
