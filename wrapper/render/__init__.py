"""Turns results into lines for a terminal."""
