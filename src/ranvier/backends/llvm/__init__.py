"""The back end for processors: layouts, kernel families and the entry point, through LLVM."""
