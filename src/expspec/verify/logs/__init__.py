"""Readers of other programs' training logs, one for each format.

`formats.read_entries` picks the reader, `launches` joins its entries into one run, and `steps.from_log` makes a series.
"""
