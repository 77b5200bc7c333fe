"""Whose work a span is."""

import getpass
import socket
from typing import NamedTuple

DEMO_VARIABLE = "NEMO_RELAY_DEMO"  # the demo sets it for its runs, whose spend is make-believe


class Owner(NamedTuple):
    user: str = ""
    host: str = ""
    is_own: bool = True  # it is the spend of this store's user


UNKNOWN_OWNER = Owner()


def local_owner() -> Owner:
    try:
        return Owner(getpass.getuser(), socket.gethostname())
    except (KeyError, OSError):  # a container's user may have no name
        return Owner("", socket.gethostname())
