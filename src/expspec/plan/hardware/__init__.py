"""GPU specifications, and the estimate of the memory that training needs."""
