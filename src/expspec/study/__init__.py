"""Studies: compiling their arms, and comparing the runs with confidence intervals."""
