"""Measurements. `make bench`, `make soak` and `make fuzz` run them; no test is timed."""
