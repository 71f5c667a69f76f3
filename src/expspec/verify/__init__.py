"""Evidence in, findings out: a run against its plan, or any run against what training must leave behind."""
