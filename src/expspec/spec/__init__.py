"""YAML with positions, turned into frozen, strict models."""
