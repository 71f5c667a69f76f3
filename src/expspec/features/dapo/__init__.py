"""`grpo.overlong` and `grpo.dynamic_sampling`: the two parts of DAPO that TRL's trainer lacks as options."""
