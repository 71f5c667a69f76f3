"""Bundles: rendering a plan into files, reading them back, and launching them."""
