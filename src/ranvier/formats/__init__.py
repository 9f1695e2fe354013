"""Model formats: each lowers its operators to the core ones."""
