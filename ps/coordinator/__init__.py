"""The coordinator: membership, epochs, snapshots and recovery. It runs on the driver."""
