"""The user's own trainer class and callbacks."""
