"""Consistency modes. Each is a kind of worker, a kind of shards, and a kind of server."""
