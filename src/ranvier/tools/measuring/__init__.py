"""Clocks, the machine and the peers, for the reports and the benchmarks alike."""
