"""Studies: compiling their arms, and comparing runs without claiming more than the scores can show."""
