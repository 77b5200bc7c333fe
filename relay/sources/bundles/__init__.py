"""Bundles: sessions' masked captures in one file, for another store.

A bundle is JSON lines, compressed with Zstandard. Values and documents are packed as in the store.

    {"format": "relay-bundle", "version": 1}            first
    {"value": 7, "is": PACKED}                          before any line that refers to it
    {"capture": KIND, "at": TIME, "is": PACKED}         in each session's order
"""

NAME = "relay-bundle"
VERSION = 1
SUFFIX = ".relay"
