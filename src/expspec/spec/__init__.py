"""The spec format: its pydantic models, and a YAML loader that keeps source positions."""
