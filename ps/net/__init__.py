"""Authenticated TCP links that carry messages and raw bytes."""
