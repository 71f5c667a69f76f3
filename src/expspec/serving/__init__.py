"""Serving gates: starting a run's server, putting it under load, and storing what happened."""
