"""A compiler for fine-tuning experiments."""
