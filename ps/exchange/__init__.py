"""Gradients to the servers and weights back, through the codec and onto the sockets."""
