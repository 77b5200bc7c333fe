"""Plays a recording to an agent.

`recording` reads the takes, which are the recorded calls with their replies. `matching` finds the take that a request
repeats, `pacing` holds its reply until its turn, and `replies` writes it for this folder. `playback` is the enforcer's
view of them all.
"""

EXIT_CODE = 76
