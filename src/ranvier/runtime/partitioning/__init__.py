"""Splits a graph between devices: `assignment` decides, and `extraction` makes the graphs."""
