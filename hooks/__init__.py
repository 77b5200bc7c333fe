"""Describes each agent: what its hooks and headers mean, and how hooks get into it. Keep this file free of imports."""
