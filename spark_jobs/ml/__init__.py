"""Spark ML estimators over `Trainer`, and the models that they fit."""
