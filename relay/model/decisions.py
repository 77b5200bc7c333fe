"""Describes the enforcer's decisions. Each is stored with what it answers, so no field may be renamed."""

from relay.util.jsonio import Json, label, string
from relay.util.structs import Struct

STOP, DENY, WARN, REWRITE = "stop", "deny", "warn", "rewrite"
OWN_WORDS = "Stopped by relay: "  # opens all that relay says in a model's place
STOPPED, DENIED = "stopped by relay", "denied by relay"
REPLAY, REPLAY_SIDE_CALL = "replay", "replay.side_call"  # rules
_NAMES = {STOP: STOPPED, DENY: DENIED, WARN: "budget warning", REWRITE: "rewritten by relay"}
_OBSERVED_NAMES = {
    STOP: "would have been stopped",
    DENY: "would have been denied",
    REWRITE: "would have been rewritten",
}


class Decision(Struct, frozen=True):
    action: str
    rule: str  # its key in config
    reason: str
    observed: bool = False  # and not acted on

    @classmethod
    def read(cls, stored: Json) -> "Decision":
        action, rule = label(stored.get("action")), label(stored.get("rule"))
        return cls(action, rule, string(stored.get("reason")), stored.get("observed") is True)

    @property
    def name(self) -> str:
        return (_OBSERVED_NAMES if self.observed else _NAMES).get(self.action, self.action)

    @property
    def stops(self) -> bool:
        return self.action == STOP and not self.observed

    @property
    def denies(self) -> bool:
        return self.action == DENY and not self.observed
