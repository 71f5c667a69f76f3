"""`data.sampling`: drawing the task of each GRPO group from a prior, with replay."""
