"""Fetching Hub, git and local sources, verifying their pins, and inspecting their content."""
