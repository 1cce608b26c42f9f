"""The user's optimizers, as the driver rehearses them and as nodes run them."""
