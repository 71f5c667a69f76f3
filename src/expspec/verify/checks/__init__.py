"""What `verify` checks on a recorded run, one module per topic. `@check` enlists a function."""
