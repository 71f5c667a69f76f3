"""Extensions of the GRPO trainer: teachers, and DAPO's dynamic sampling."""
