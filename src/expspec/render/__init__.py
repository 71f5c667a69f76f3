"""A plan, turned into the files of a bundle."""
