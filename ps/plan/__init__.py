"""Who owns which parameters and who talks to whom. Plain data, computed without I/O."""
