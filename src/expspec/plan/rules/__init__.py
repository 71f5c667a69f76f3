"""The rules that are checked before launch, one module per topic. `@check` registers a function."""
