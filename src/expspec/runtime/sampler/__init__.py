"""vLLM as the sampler of a job: its seed, and whether its weights follow the trainer's."""
