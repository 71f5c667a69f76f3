"""A run folder: the names in it, the record of the job, and what is stored beside that."""
