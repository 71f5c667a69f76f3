"""Rolling out episodes in an environment, and training on them with TRL's GRPO loss."""
