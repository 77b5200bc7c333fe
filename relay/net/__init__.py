"""Addresses, proxies, certificates, and who may connect."""
