"""Agents: what their hooks and headers mean, and how hooks get into them. Keep this file free of imports."""
