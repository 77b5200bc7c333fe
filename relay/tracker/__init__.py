"""Builds one session's record from observations."""
