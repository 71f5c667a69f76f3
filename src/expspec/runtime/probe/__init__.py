"""The job of `expspec probe`: the real trainer makes rollouts, and takes no step."""
