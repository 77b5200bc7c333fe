"""Producers that read files: agents' own logs, and bundles."""

BUNDLE_SUFFIX = ".relay"
