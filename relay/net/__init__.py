"""Handles addresses, proxies and certificates, and decides who may connect."""
