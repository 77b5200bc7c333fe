"""Defines what an agent, a wire API and an output format must each say of itself, and the registry of them.

Every command loads the specs, so a spec's module imports only what it declares. Its methods import the rest.
"""
