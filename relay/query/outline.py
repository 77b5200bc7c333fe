"""A session's header and its tree of nodes, for `relay show` and the page."""

import posixpath
from collections import defaultdict
from dataclasses import asdict, dataclass, fields

from relay.model.facts import Node, SpanRow, Summary
from relay.model.money import Charge, Pricing, Sums
from relay.model.times import timestamp
from relay.model.trace import Totals
from relay.query.reader import Reader
from relay.store import charges, spans
from relay.store.sessions import Filter, StoredSession
from relay.store.spans import EVERY_SPAN, StoredSpan
from relay.util.jsonio import Json, present


@dataclass
class Header:
    id: str
    agent: str
    version: str
    model: str
    project: str
    repository: str
    branch: str
    user: str
    host: str
    name: str
    run: str
    runs: list[str]
    title: str
    started_at: str
    updated_at: str
    ended: str | None
    turns: int
    tool_calls: int
    failed_tool_calls: int
    subagents: int
    lost_captures: int
    masked_values: int
    git: Json
    files: list[str]
    totals: Totals
    metadata: Json

    def as_json(self) -> Json:
        own = vars(self).copy()
        totals, metadata = own.pop("totals"), own.pop("metadata")
        return own | asdict(totals) | {"metadata": metadata}


def header(reader: Reader, session: StoredSession) -> Header:
    summary, prices = session.summary, reader.prices.in_folder(session.summary.folder)
    totals = Totals(failed_calls=summary.failed_calls, side_calls=summary.side_calls)
    totals.note_unseen(summary.unseen_calls)
    for spend in charges.of_sessions(reader.database, Filter(session=session.id)):
        totals.add_charge(prices.overlaid(spend.charge))
    return Header(
        id=session.id,
        agent=session.agent,
        project=session.project,
        run=summary.runs[-1] if summary.runs else "",
        started_at=timestamp(summary.started),
        updated_at=timestamp(summary.updated),
        files=_changed_files(reader, session),
        totals=totals,
        **{each.name: getattr(summary, each.name) for each in fields(Header) if each.name in Summary._fields},
    )


def _changed_files(reader: Reader, session: StoredSession) -> list[str]:
    """Return what edit tools changed. Files within the project are named from its root."""
    named = spans.edited_paths(reader.database, session.number)
    paths = (posixpath.normpath(posixpath.join(session.summary.folder, path)) for path in named)
    return sorted({path.removeprefix(f"{session.project}/") if session.project else path for path in paths})


def nodes(reader: Reader, session: StoredSession, among: range = EVERY_SPAN, after: int = 0) -> list[Node]:
    """Return the spans that have changed since the revision `after`. Parents come before their children."""
    return [node for _, node in rows_and_nodes(reader, session, among, after)]


def rows_and_nodes(
    reader: Reader, session: StoredSession, among: range = EVERY_SPAN, after: int = 0
) -> list[tuple[SpanRow, Node]]:
    if not (stored := spans.in_order(reader.database, session.number, among, after)):
        return []
    prices, bills = reader.prices.in_folder(session.summary.folder), defaultdict[int, list[Charge]](list)
    agent_costs: dict[int, float | None] = {}
    for span, agent_cost, charge in charges.of_spans(
        reader.database, session.number, stored[0].row.span, stored[-1].row.span
    ):
        bills[span].append(prices.overlaid(charge))
        agent_costs[span] = agent_cost
    return [(each.row, _node(each, bills[each.row.span], agent_costs.get(each.row.span))) for each in stored]


def with_ancestors(reader: Reader, session: StoredSession, among: range) -> list[tuple[SpanRow, Node]]:
    """Return some spans in order, with all those that they are within."""
    found = {row.span: (row, node) for row, node in rows_and_nodes(reader, session, among)}
    wanted = [row.parent for row, _ in found.values()]
    while wanted:
        if (index := wanted.pop()) is not None and index not in found:
            for row, node in rows_and_nodes(reader, session, range(index, index + 1)):
                found[index] = row, node
                wanted.append(row.parent)
    return [found[index] for index in sorted(found)]


def tree(reader: Reader, session: StoredSession) -> list[Node]:
    children: defaultdict[str | None, list[Node]] = defaultdict(list)
    for each in nodes(reader, session):
        each.children = children[each.id]
        children[each.parent].append(each)
    return children[None]


def _node(stored: StoredSpan, bill: list[Charge], agent_cost: float | None) -> Node:
    row = stored.row
    node = Node(id=row.id, parent=stored.parent_id, started_at=timestamp(row.started), step=row.step, **stored.content)
    if row.ended is not None:
        node.seconds = max(0, round((row.ended - row.started) / 1e6 - node.details.get("waited_seconds", 0), 6))
    if node.kind == "call":
        _add_cost(node, Pricing(charges=tuple(bill)), agent_cost)
    elif node.kind == "total":
        added = Sums()
        for charge in bill:
            added.add_charge(charge)
        node.data = node.data | present({"cost_usd": added.cost_usd, "cost_by_agent_usd": added.cost_by_agent_usd})
    return node


def _add_cost(node: Node, pricing: Pricing, agent_cost: float | None) -> None:
    if cost := pricing.cost:
        node.cost_usd, node.details = cost.total, node.details | present(pricing.metadata)
    elif agent_cost is not None:
        node.cost_usd, node.details = agent_cost, node.details | {"cost_basis": "agent"}
    elif pricing.gaps:
        node.unpriced = True
