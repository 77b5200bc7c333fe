"""Describes what calls cost, and what a cost leaves out."""

from collections import Counter
from collections.abc import Iterable
from typing import Any, Literal

from relay.model.usage import NO_USAGE, Usage, known_sum
from relay.util.structs import Struct, replace

# Where the dollars come from, or else why there are none.
Basis = Literal[
    "reported",
    "configured",
    "catalogue",
    "agent",  # its own figure
    "waived",
    "fees",
    "unpriced",
    "self-hosted",
    "uncounted",
    "refused",
    "in a total",
    "replayed",
]
_WHY_UNPRICED = {
    "unpriced": ("no price is known", "Run relay prices update, or add it under [prices] in config.toml."),
    "self-hosted": (
        "it is self-hosted, so no list price applies",
        "Add it under [prices] in config.toml; 0 is allowed.",
    ),
    "uncounted": (
        "a reply gave no usable token counts",
        "The provider's bill has it; a stream may need include_usage.",
    ),
}
PARTIAL_OUTPUT = "the rest of its output"  # among a charge's missing parts


class Gap(Struct, frozen=True):
    """Something that a cost leaves out."""

    model: str
    cause: str
    mend: str


class Charge(Struct, frozen=True):
    """One line of a bill: a model's tokens, or its fees. Lines on the same terms may be summed."""

    model: str
    basis: Basis
    usage: Usage = NO_USAGE
    dollars: float | None = None
    calls: int = 0  # only a call's first line counts it. With -1, it takes back an earlier line.
    requested_model: str = ""
    factor: float = 1  # what its speed, tier and region make of the standard rates
    missing: tuple[str, ...] = ()  # the parts that have no price
    prompt_dollars: float | None = None
    completion_dollars: float | None = None

    @property
    def is_unpriced(self) -> bool:
        """Tell whether a price is missing. A request that the provider turned down has none to miss."""
        return self.basis in _WHY_UNPRICED

    @property
    def weight(self) -> int:
        """Return how much this line adds to each of its gaps. A line and the one that takes it back sum to 0."""
        if self.basis == "uncounted":
            return self.calls
        return self.calls + (self.usage.prompt or 0) + (self.usage.completion or 0) if self.is_unpriced else 1

    def taken_back(self) -> "Charge":
        dollars = None if self.dollars is None else -self.dollars
        return replace(self, usage=self.usage.negated(), dollars=dollars, calls=-self.calls)

    @property
    def gaps(self) -> list[Gap]:
        if self.is_unpriced:
            return [Gap(self.model, *_WHY_UNPRICED[self.basis])]
        return [Gap(self.model, *_why_missing(part)) for part in self.missing]


def _why_missing(part: str) -> tuple[str, str]:
    if part == PARTIAL_OUTPUT:
        return "the agent logged only the start of a reply's output count", "The provider's bill has the rest."
    return f"no price is known for {part}", "The provider's bill has it; relay prices update may bring the rate."


class Cost(Struct, frozen=True):
    total: float
    basis: str
    prompt: float | None = None
    completion: float | None = None


class Pricing(Struct, frozen=True):
    """One call's bill."""

    listed: tuple[Charge, ...] = ()  # with no prices of the user's
    charges: tuple[Charge, ...] = ()

    @property
    def cost(self) -> Cost | None:
        """Return the sum of the priced lines, which is a lower bound if there are gaps."""
        priced = [each for each in self.charges if each.dollars is not None]
        if not priced:
            return None
        prompt = completion = None
        for each in priced:
            prompt, completion = known_sum(prompt, each.prompt_dollars), known_sum(completion, each.completion_dollars)
        basis = "catalogue" if priced[0].basis == "fees" else priced[0].basis
        return Cost(sum(each.dollars or 0 for each in priced), basis, prompt, completion)

    @property
    def gaps(self) -> list[Gap]:
        return list(dict.fromkeys(gap for each in self.charges if each.calls >= 0 for gap in each.gaps))

    @property
    def metadata(self) -> dict[str, object]:
        """Say where the cost comes from, and what it leaves out."""
        if (cost := self.cost) is None:
            return {}
        left_out = [f"{gap.model}: {gap.cause}" for gap in self.gaps]
        return {"cost_basis": cost.basis, "cost_is_floor": bool(left_out) or None, "cost_leaves_out": left_out}


class Sums(Struct, kw_only=True, dict=True):
    """Adds up charges. Side calls and failed attempts are included, since they are billed too."""

    model_calls: int = 0
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    cached_tokens: int | None = None
    cost_usd: float | None = None
    unpriced_calls: int = 0
    cost_is_floor: bool = False
    cost_gaps: list[Gap] = []
    cost_by_agent_usd: float | None = None  # the part of `cost_usd` that is the agent's own figure
    unseen_calls: list[str] = []  # the kinds that its sources cannot see

    def __post_init__(self) -> None:
        self._lines = Counter[Gap]()  # how many have each gap

    def __reduce__(self) -> tuple[Any, ...]:
        """Keep those counts in a checkpoint, though they are no field of the JSON."""
        return *super().__reduce__(), vars(self)

    @property
    def tokens(self) -> int:
        return (self.prompt_tokens or 0) + (self.completion_tokens or 0)

    def note_unseen(self, kinds: Iterable[str]) -> None:
        self.unseen_calls += [kind for kind in kinds if kind not in self.unseen_calls]

    def add_charge(self, charge: Charge) -> None:
        self.model_calls += charge.calls
        self.prompt_tokens = known_sum(self.prompt_tokens, charge.usage.prompt)
        self.completion_tokens = known_sum(self.completion_tokens, charge.usage.completion)
        self.cached_tokens = known_sum(self.cached_tokens, charge.usage.cache_read)
        if charge.dollars is not None:
            self.cost_usd = round((self.cost_usd or 0) + charge.dollars, 12)
        if charge.basis == "agent":
            self.cost_by_agent_usd = round((self.cost_by_agent_usd or 0) + (charge.dollars or 0), 12)
        if charge.is_unpriced:
            self.unpriced_calls += charge.calls
        if gaps := charge.gaps:
            self._lines.update(dict.fromkeys(gaps, charge.weight))
            self.cost_gaps = [gap for gap, lines in self._lines.items() if lines]
        self.cost_is_floor = self.cost_usd is not None and bool(self.cost_gaps)
