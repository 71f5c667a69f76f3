"""Two contracts, compared by meaning."""
