"""Several datasets in `data.train`, with weights and fractions."""
