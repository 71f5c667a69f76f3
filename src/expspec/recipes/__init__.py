"""TRL, open-r1 and alignment-handbook recipes, turned into specs."""
