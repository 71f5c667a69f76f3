"""`grpo.teachers` and `grpo.routing`: on-policy distillation from one or more teachers."""
