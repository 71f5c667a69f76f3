"""Reading and writing a run folder: its file names, the job's record, and the model's lineage."""
