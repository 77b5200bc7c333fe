"""Python runs this at its start. Large programs otherwise spend much of theirs in looking for reference cycles."""

import gc

gc.set_threshold(1_000_000)
