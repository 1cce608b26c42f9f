"""Embedding tables: sharded by row, and fetched a batch's rows at a time."""
