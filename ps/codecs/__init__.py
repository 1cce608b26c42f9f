"""Compression of gradients and weights: the codecs, and their error feedback."""
