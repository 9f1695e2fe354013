"""Runs a model over many inputs, in this process or on a cluster, and can pick up where it left."""
