"""Modules and tensors of a model, worked out from its config and tensor names, without torch."""
