"""What is known of GPUs and of model architectures, and the memory that one needs on the other."""
