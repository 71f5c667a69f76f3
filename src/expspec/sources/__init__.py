"""Hub, git and local pins, turned into checked local files and facts about them."""
