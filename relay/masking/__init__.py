"""Finds what must never reach the store or an export."""
