"""A batch in, a gradient out: the forward pass, losses, metrics, and the replica's backward."""
