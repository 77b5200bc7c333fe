"""Serves the HTTP that agents send. It forwards first, and leaves recording to the recorder."""
