"""Python runs this at the start of each program in a warm world. It saves work that no test looks at."""

import atexit
import gc
import os
import sys

program = os.path.basename(sys.argv[0])

# Large programs otherwise spend much of their start in looking for reference cycles.
gc.set_threshold(1_000_000)


def skip_last_collection():
    """Leave the cycles unfreed at exit, unless a thread still runs.

    A Hermes chat ends while its thread for a title is at work. That thread can crash if the exit is quick.
    """
    threading = sys.modules.get("threading")
    if not threading or threading.active_count() == 1:
        gc.freeze()


if program != "relay":  # whose exit is under test
    atexit.register(skip_last_collection)

# Hermes makes a dozen HTTP clients, and each would parse all of certifi's roots. A folder of roots is read on demand.
# A chat is left alone: its call for a title, which now comes too late for a one-turn run, would race with the exit.
if program == "hermes" and "-z" in sys.argv:
    os.environ.setdefault("SSL_CERT_DIR", "/etc/ssl/certs")

# A test that needs Hermes's call for a title has the exit wait for it.
if program == "hermes" and "TEST_AWAITS_TITLE" in os.environ:
    import threading

    def start(thread, start=threading.Thread.start):
        thread.daemon &= thread.name != "auto-title"
        start(thread)

    threading.Thread.start = start
