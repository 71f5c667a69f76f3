"""Starting a run's server and testing it under load. Needs the `serve` extra."""
