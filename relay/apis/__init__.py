"""Reads the wire APIs. `specs` describes them, and each has a codec that builds on `base`."""
