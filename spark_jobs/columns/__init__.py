"""From a DataFrame's columns to the arrays that a model takes."""
