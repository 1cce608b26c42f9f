"""Job files: reading them, and running them."""
