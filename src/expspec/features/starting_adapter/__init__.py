"""Continuing to train an existing LoRA adapter."""
