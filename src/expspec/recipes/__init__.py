"""Converting TRL, open-r1 and alignment-handbook recipes to specs."""
