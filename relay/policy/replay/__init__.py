"""Plays a recording to an agent.

`recording` reads the recorded calls with their replies. `matcher` finds the one that a request repeats, and `pacer`
holds its reply until its turn. `playback` joins them, and writes the reply for this folder.
"""

EXIT_CODE = 76
