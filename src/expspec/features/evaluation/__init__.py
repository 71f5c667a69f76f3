"""`data.eval`, the `eval` section and `expspec eval`: scores on held-out data."""
