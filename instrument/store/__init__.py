"""Runs on disk: sealed HDF5 shards and their index."""
