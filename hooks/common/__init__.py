"""Holds what several agents share."""
