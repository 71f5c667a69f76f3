"""Rendering and tokenizing rows as TRL does, without torch or transformers."""
