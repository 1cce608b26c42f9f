"""The user's model beyond its trained parameters: its other state, its modes and its code."""
