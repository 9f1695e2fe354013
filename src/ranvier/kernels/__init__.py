"""From a graph to machine code: layouts, fusion, kernel families, memory and the entry point."""
