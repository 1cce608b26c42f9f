"""Rows in, batches out: columns, the spool on disk, each step's rows, and the loader."""
