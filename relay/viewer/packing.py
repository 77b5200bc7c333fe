"""A session's requests, made small for one file."""

import re
from dataclasses import asdict
from difflib import SequenceMatcher
from itertools import accumulate, groupby

from relay.model.parts import common_length
from relay.model.spans import ModelCall
from relay.model.trace import Trace
from relay.query.comparison import Comparisons, ShownPart
from relay.util.jsonio import Json

_SHORTEST_WORTH_IT = 1000
_PHRASE = re.compile(r".{1,200}?(?:[\n.,;]|$)|.{1,200}", re.DOTALL)


def packed_requests(trace: Trace) -> Json:
    """Places are given as runs, and a text that is much like an earlier one as its differences."""
    comparisons, requests = Comparisons(), []
    latest: dict[str, ModelCall] = {}  # that succeeded, in each conversation
    for call in trace.calls:
        before = latest.get(call.conversation)
        if not call.error:
            latest[call.conversation] = call
        number, request = (before.number, before.request) if before else (None, None)
        comparison = comparisons.compare(number, request, call.request)
        stretches = [(change, _runs(places)) for change, places in comparison.stretches]
        requests.append(vars(comparison) | {"stretches": stretches})
    return {"requests": requests, "parts": _with_differences(comparisons.parts)}


def _runs(places: list[int]) -> list[tuple[int, int]]:
    """Each as its first place and its length."""
    runs = (list(run) for _, run in groupby(enumerate(places), lambda pair: pair[1] - pair[0]))
    return [(run[0][1], len(run)) for run in runs]


def _with_differences(parts: list[ShownPart]) -> list[Json]:
    bases: dict[tuple[str, str], list[int]] = {}  # the latest whole texts of each kind and name
    packed = []
    for place, part in enumerate(parts):
        packed.append(asdict(part))
        if len(part.text) < _SHORTEST_WORTH_IT or part.kind == "tool result":
            continue
        earlier = bases.setdefault((part.kind, part.name), [])
        for base in earlier[:-5:-1]:
            if pieces := _pieces(parts[base].text, part.text):
                packed[-1] = {"kind": part.kind, "name": part.name, "base": base, "pieces": pieces}
                break
        else:
            earlier.append(place)
    return packed


def _pieces(base: str, text: str) -> list[str | tuple[int, int]] | None:
    """New texts, and ranges of the base's characters. None unless most of it is in the base."""
    start = common_length(base, text)
    end = common_length(base[start:][::-1], text[start:][::-1])
    old, new = (_PHRASE.findall(each[start : len(each) - end]) for each in (base, text))
    offsets = list(accumulate(map(len, old), initial=start))
    pieces: list[str | tuple[int, int]] = [(0, start)]
    for change, i, j, k, m in SequenceMatcher(None, old, new).get_opcodes():
        pieces.append((offsets[i], offsets[j]) if change == "equal" else "".join(new[k:m]))
    pieces.append((len(base) - end, len(base)))
    size = sum(len(piece) if isinstance(piece, str) else 12 for piece in pieces)
    return pieces if size < len(text) / 2 else None
