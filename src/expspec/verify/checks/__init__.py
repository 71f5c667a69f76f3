"""The checks that `verify` runs on a recorded run, one module per topic. `@check` registers a function."""
