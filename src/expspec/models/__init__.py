"""Modules and tensors of a model, worked out from its config or its tensors' names and shapes, without torch."""
