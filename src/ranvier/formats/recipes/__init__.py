"""Lowerings that the formats share, so that each piece of arithmetic is written once."""
