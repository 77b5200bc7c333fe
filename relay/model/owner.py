"""Says whose work a span is."""

from typing import NamedTuple

DEMO_VARIABLE = "NEMO_RELAY_DEMO"  # the demo sets it for its runs, whose spend is make-believe


class Owner(NamedTuple):
    user: str = ""
    host: str = ""
    is_own: bool = True  # it is the spend of this store's user


UNKNOWN_OWNER = Owner()
