"""A node: the process that joins a worker and a server to the network."""
