"""`grpo.environment` and `grpo.shaping`: GRPO on multi-turn episodes in an environment."""
