"""Checks of a run's steps, shared by `verify` and `audit`.

`from_log` and `from_record` read a file into a `Series`, and `rules` checks the series.
"""
