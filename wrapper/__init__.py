"""Holds the command line, launching, set-up and doctor. It is the only place that wires parts together."""
