"""Each family is one way to spread a kind of work over threads."""
