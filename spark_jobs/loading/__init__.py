"""Brings a DataFrame's rows to the workers: dealt into slices, and shuffled as blocks."""
