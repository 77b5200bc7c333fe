"""Reads the wire APIs. Each has a folder, and the modules here hold what they share."""
