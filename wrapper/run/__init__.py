"""Runs an agent or a daemon under the recorder."""
