"""The `serve` section and `expspec serve`: checking that a run's model can be served."""
