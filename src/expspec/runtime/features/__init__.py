"""One module per group of spec fields. Each `Feature` in them is found and used without further wiring."""
