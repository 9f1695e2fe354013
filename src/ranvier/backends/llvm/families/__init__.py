"""One loop nest per family of operators, written once for every instruction set."""
