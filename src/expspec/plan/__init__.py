"""Pure functions from a spec and its inputs to a plan: batch and step arithmetic, rules and trainer arguments."""
