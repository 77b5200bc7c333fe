"""Decides whose each capture is: on identifiers, then on content, and says which."""
