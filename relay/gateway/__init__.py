"""The HTTP server that agents talk to. It forwards first; recording is somebody else's job."""
