"""Workers: each runs one replica of the model over one partition of the rows."""
