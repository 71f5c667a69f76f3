"""`expspec probe`: whether the starting model's rollouts have a training signal. The job is in `runtime/probe`."""
