"""Training state as a value: packed for snapshots, and stored as checkpoints."""
