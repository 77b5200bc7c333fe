"""Launching, set-up, doctor and the command line: the only place that wires parts together."""
