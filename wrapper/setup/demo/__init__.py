"""`relay demo`: real Hermes against a scripted model."""
