"""`expspec smoke`: the whole job, for two steps, on a shrunken random copy of the model."""
