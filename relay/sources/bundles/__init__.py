"""Bundles: sessions' masked captures in one file, for another store."""

SUFFIX = ".relay"
