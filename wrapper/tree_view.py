"""A session's tree, and its explanation, as lines for a terminal."""

from collections.abc import Iterator
from datetime import datetime

from relay.jsonio import Json, as_text
from relay.wrapper.terminal import dollars, inert, one_line, paint, plural, tokens

_BAR = 24


def local_time(stamp: str, pattern: str = "%Y-%m-%d %H:%M") -> str:
    return datetime.fromisoformat(stamp).astimezone().strftime(pattern)


def _duration(seconds: float | None) -> str:
    if seconds is None:
        return "running"
    return (
        f"{seconds * 1000:.0f} ms"
        if seconds < 1
        else f"{seconds:.1f} s"
        if seconds < 120
        else f"{seconds / 60:.0f} min"
    )


def _usage(counts: Json) -> str:
    if counts.get("prompt_tokens") is None:
        return ""
    cached = f" ({tokens(counts['cached_tokens'])} cached)" if counts.get("cached_tokens") else ""
    return f"{tokens(counts['prompt_tokens'])} in{cached}, {tokens(counts.get('completion_tokens'))} out"


def _dim(*parts: str) -> str:
    return paint(inert(" · ".join(filter(None, parts))), dim=True)


def header_lines(header: Json) -> Iterator[str]:
    about = _dim(f"{header['agent']} {header['version']}".strip(), local_time(header["started_at"]), header["project"])
    yield f"{paint(inert(header['id']), bold=True)}  {about}"
    nouns = (("turns", "turn"), ("model_calls", "model call"), ("tool_calls", "tool call"), ("subagents", "subagent"))
    counts = ", ".join(plural(header[key], noun) for key, noun in nouns if header[key] or key == "model_calls")
    cost = dollars(header["cost_usd"], header["unpriced_calls"])
    yield " · ".join(filter(None, [counts, _usage(header), cost.strip("-")]))


def node_lines(node: Json, width: int) -> Iterator[str]:
    """The first line names the node; the others are what was said."""
    kind, name, took = node["kind"], one_line(node["name"], 60), _duration(node.get("seconds"))
    said: list[tuple[str, str]] = []
    if kind == "call":
        cost = (
            dollars(node.get("cost_usd"), 1)
            if node.get("unpriced")
            else dollars(node["cost_usd"])
            if "cost_usd" in node
            else ""
        )
        title = f"{paint('call ' + str(node['call']), fg='blue')} {name}  {_dim(_usage(node), cost, took)}"
        said = [("answer", node.get("text", "")), ("incomplete", node.get("incomplete", ""))]
    elif kind == "tool":
        arguments = one_line(
            " ".join(map(as_text, node.get("arguments", {}).values())), max(20, width - len(name) - 16)
        )
        title, said = f"{paint(name, fg='yellow')} {arguments}  {_dim(took)}", [("result", node.get("result", ""))]
    elif kind in ("turn", "subagent", "side"):
        label = {
            "turn": name,
            "subagent": f"subagent {one_line(node.get('subagent_id', ''), 40)}",
            "side": f"side call: {name}",
        }[kind]
        label = paint(label, bold=kind != "side", fg="magenta" if kind == "subagent" else None)
        title = f"{label}  {_dim(local_time(node['started_at'], '%H:%M:%S'), took)}"
        said = [("harness" if node.get("injected") else "user" if kind == "turn" else "task", node.get("prompt", ""))]
        if not any(child.get("text") for child in node.get("children", [{"text": "follows"}])):
            said.append(("answer", node.get("answer", "")))
    else:
        title, said = _dim(name), [("summary", node.get("summary", ""))]
    yield title
    for label, text in (*said, ("error", node.get("error", ""))):
        if text.strip():
            shown = one_line(text, max(20, width - len(label) - 2) * (3 if label in ("user", "answer") else 1))
            yield paint(f"error: {shown}", fg="red") if label == "error" else f"{_dim(label + ':')} {shown}"


def tree_lines(nodes: list[Json], width: int, indent: str | None = None) -> Iterator[str]:
    for node in nodes:
        is_last = node is nodes[-1]
        branch, below = (
            ("", "")
            if indent is None
            else (indent + ("└─ " if is_last else "├─ "), indent + ("   " if is_last else "│  "))
        )
        title, *said = node_lines(node, width - len(below) - 3)
        yield from [""] * (indent is None)
        yield paint(branch, dim=True) + title
        yield from (paint(below + ("│  " if node["children"] else "   "), dim=True) + line for line in said)
        yield from tree_lines(node["children"], width, below)


def explanation_lines(explanation: Json, listed_tools: int = 10) -> Iterator[str]:
    shares = explanation["tokens"]
    yield paint(f"Where the {tokens(shares['total_tokens'])} tokens went", bold=True)
    yield _dim(shares["note"])
    for share in shares["shares"]:
        bar = paint("█" * round(share["share"] * _BAR), fg="blue")
        yield f"  {share['name']:<14}{tokens(share['tokens']):>12}  {share['share']:>4.0%}  {bar}"
    for title, key in (
        ("Tool schemas", "tool_schemas"),
        ("MCP servers", "mcp_servers"),
        ("Tool results", "tool_results"),
    ):
        if rows := shares[key]:
            yield f"\n{paint(title, bold=True)}"
            for row in rows[:listed_tools]:
                use = (
                    plural(row["calls"], "call")
                    if row["calls"]
                    else paint("never called", fg="yellow") * (key != "tool_results")
                )
                yield f"  {one_line(row['name'], 40):<40}{tokens(row['tokens']):>12}  {use}"
            if rest := rows[listed_tools:]:
                unused, total = sum(not row["calls"] for row in rest), sum(row["tokens"] for row in rest)
                yield _dim(f"  and {len(rest)} more ({unused} never called), {tokens(total)} tokens; --json lists all")
    yield f"\n{paint('Why the cache missed', bold=True)}"
    for miss in explanation["cache_misses"]:
        cost = dollars(miss["cost_lost_usd"], miss["cost_lost_usd"] is None)
        loss = f"{tokens(miss['tokens_lost'])} tokens lost, {cost}"
        yield f"  call {miss['call']}, after call {miss['previous_call']}: {inert(miss['where'])}  {_dim(loss)}"
        for side, colour in (("before", "red"), ("after", "green")):
            if miss[side]:
                yield f"    {paint(f'{side}:'.ljust(7), fg=colour)} {one_line(miss[side], 100)}"
    if not explanation["cache_misses"]:
        yield "  No miss was found."
    if silent := explanation["calls_without_cache_counts"]:
        yield f"  For {plural(silent, 'call')} it is unknown: the provider gave no cache counts."
