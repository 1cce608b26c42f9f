"""Strategies: when a worker pushes, what it pushes, and what a server does with it."""
