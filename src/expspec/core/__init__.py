"""Building blocks for every other package: findings, rules, errors, hashing and text. Imports nothing heavy."""
