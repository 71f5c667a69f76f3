"""`policy` and `lineage`: which models and datasets a run descends from, and whether that is allowed."""
