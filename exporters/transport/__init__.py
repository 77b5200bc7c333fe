"""How exporters reach a backend: HTTP, batches, pacing and retries."""
