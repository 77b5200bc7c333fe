"""Python runs this at the start of each program in a warm world. It saves work that no test looks at."""

import atexit
import gc
import os
import sys

program = os.path.basename(sys.argv[0])

# Large programs otherwise spend much of their start in looking for reference cycles.
gc.set_threshold(1_000_000)

# They also spend up to a quarter of their time in freeing those cycles at exit. Only relay's own exit is under test.
if program != "relay":
    atexit.register(gc.freeze)

# Hermes makes a dozen HTTP clients, and each would parse all of certifi's roots. A folder of roots is read on demand.
# A chat is left alone: its call for a title, which now comes too late for a one-turn run, would race with the exit.
if program == "hermes" and "-z" in sys.argv:
    os.environ.setdefault("SSL_CERT_DIR", "/etc/ssl/certs")
