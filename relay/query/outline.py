"""A session's header and its tree of nodes, for `relay show` and the page."""

import posixpath
from collections import defaultdict

from relay.model.facts import Node, SpanRow
from relay.model.money import Charge, Pricing, Sums
from relay.query.reader import Reader
from relay.query.totals import Description
from relay.store import charges, spans
from relay.store.sessions import Filter, StoredSession
from relay.store.spans import EVERY_SPAN, StoredSpan
from relay.util.clock import timestamp
from relay.util.jsonio import Json, present


class Header(Description, kw_only=True):
    version: str
    ended: str | None
    masked_values: int
    git: Json
    files: list[str]
    metadata: Json


def header(reader: Reader, session: StoredSession) -> Header:
    started, updated = timestamp(session.summary.started), timestamp(session.summary.updated)
    found = Header.of(session, started_at=started, updated_at=updated, files=_changed_files(reader, session))
    for spend in charges.of_sessions(reader.database, Filter(session=session.id)):
        found.add_charge(reader.priced(spend.folder, spend.charge))
    return found


def _changed_files(reader: Reader, session: StoredSession) -> list[str]:
    """Return what edit tools changed. Files within the project are named from its root."""
    named = spans.edited_paths(reader.database, session.number)
    paths = (posixpath.normpath(posixpath.join(session.summary.folder, path)) for path in named)
    return sorted({path.removeprefix(f"{session.project}/") if session.project else path for path in paths})


def rows_and_nodes(
    reader: Reader, session: StoredSession, among: range = EVERY_SPAN, after: int = 0
) -> list[tuple[SpanRow, Node]]:
    """Return the spans that have changed since the revision `after`. Parents come before their children."""
    if not (stored := spans.in_order(reader.database, session.number, among, after)):
        return []
    bills: defaultdict[int, list[Charge]] = defaultdict(list)
    agent_costs: dict[int, float | None] = {}
    first, last = stored[0].row.span, stored[-1].row.span
    for span, agent_cost, charge in charges.of_spans(reader.database, session.number, first, last):
        bills[span].append(reader.priced(session.summary.folder, charge))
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
    for _, each in rows_and_nodes(reader, session):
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
