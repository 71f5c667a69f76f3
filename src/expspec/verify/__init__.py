"""Checking a finished run: against its spec (`verify`), or for evidence that it trained at all (`audit`)."""
