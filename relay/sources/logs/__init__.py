"""Imports the sessions that agents have logged."""
