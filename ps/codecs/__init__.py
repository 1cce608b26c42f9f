"""Fewer bytes on the wire: the codecs, and the state that keeps them from losing anything."""
