"""A trained model: storing it, and scoring DataFrames with it."""
