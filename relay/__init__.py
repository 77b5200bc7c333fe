"""A local flight recorder for coding agents. Every Python module is private: see docs/compatibility.md."""

__version__ = "0.1.0"
