"""Findings, rules, digests and the types of everything that is stored. Imports nothing heavy."""
