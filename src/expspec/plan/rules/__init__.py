"""The rules that are decided before launch, one module per topic. `@check` enlists a function."""
