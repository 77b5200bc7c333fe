"""The account that this process runs under."""

import getpass
import os
import socket
from typing import NamedTuple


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
