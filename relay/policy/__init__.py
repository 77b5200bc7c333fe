"""Decides whether a model call or a tool call may go ahead. It is loaded only under a policy.

It runs on the gateway's event loop, and keeps its own count of spend, since the recorder may be behind.
"""
