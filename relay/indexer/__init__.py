"""Turns a session's captures into the rows that queries read."""
