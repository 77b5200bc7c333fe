"""The account that this process runs under."""

import getpass
import os
import socket
from typing import NamedTuple

DEMO_VARIABLE = "NEMO_RELAY_DEMO"  # the demo sets it for its runs, whose spend is not this account's


class Account(NamedTuple):
    user: str
    host: str
    home: str


def local_account() -> Account:
    try:
        user = getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        user = ""
    return Account(user, socket.gethostname(), os.path.expanduser("~"))
