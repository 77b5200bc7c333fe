"""Builds one session's trace from observations."""

# Raise this when a change to the tracker, a codec or an adapter gives stored captures another meaning. Every session's
# rows are then made anew. tests/test_upgrades.py fails if that was forgotten.
TRACKER_VERSION = 8
