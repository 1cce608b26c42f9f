"""Servers: they average pushes, run the optimizer on their shards, and publish the weights."""
