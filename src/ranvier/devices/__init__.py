"""The places where a graph can run."""
