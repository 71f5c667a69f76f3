"""Pure functions from a contract and its inputs to the plan: arithmetic, rules, trainer arguments, expectations."""
