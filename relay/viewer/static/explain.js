// What `relay explain` says of one session.

const MILD_FINDINGS = ["context jump", "slow step"];

function findingRow(session, finding) {
  const cost = finding.cost_usd && `the repeats cost ${dollars(finding.cost_usd)}`;
  return h("a.found", {href: linkTo(session.id, "conversation", finding.scope)},
    badge(finding.kind, MILD_FINDINGS.includes(finding.kind) ? "warm" : "bad"),
    h("span.grow", finding.summary, " ", h("span.faint", dotted(oneLine(finding.step, 60), cost))));
}

const lossOf = (miss, beside) => `${plural(miss.tokens_lost, "token")} lost · ${dollars(miss.cost_lost_usd, beside)}`;

const missDetails = (miss) => [
  miss.provider_says && miss.cause !== "provider" && h(".faint", `The provider says: ${miss.provider_says}`),
  miss.before && h("pre.before", `− ${oneLine(miss.before)}`),
  miss.after && h("pre.after", `+ ${oneLine(miss.after)}`),
];

function missCard(session, miss, beside) {
  return h(".finding",
    h(".row.wraps", h("a.link", {href: linkTo(session.id, "request", miss.call)}, h("b", `Call ${miss.call} missed the cache`)),
      h("span.grow.whole", miss.where), h("span.faint", lossOf(miss, beside))),
    missDetails(miss));
}

function causeCard(session, cause, beside) {
  const first = session.misses.get(cause.calls[0]);
  if (cause.calls.length === 1) return missCard(session, first, beside);
  const link = (call) => [h("a.link", {href: linkTo(session.id, "request", call)}, String(call)), " "];
  return h(".finding",
    h(".row.wraps", h("b", `${plural(cause.calls.length, "miss")} of one cause`), h("span.grow.whole", cause.where), h("span.faint", lossOf(cause, beside))),
    missDetails(first),
    shortened(".faint.calls", cause.calls, 12, "call", (calls) => ["Calls ", calls.map(link)]));
}

function meters(rows, kind, noteOf) {
  const most = largest(rows, (row) => row.tokens) || 1;
  const line = (row) => h("tr", h("td", row.name), h("td", count(row.tokens)), h("td.faint", noteOf(row)), h("td", meter(kind, row.tokens / most)));
  return shortened("", rows, 30, "row", (shown) => h("table.meters", shown.map(line)));
}

function tokenSections({tokens, cache_miss_causes: causes, calls_without_cache_counts: silent}, session) {
  const calls = (row) => (row.calls ? plural(row.calls, "call") : badge("never called", "warm"));
  const section = (title, rows, noteOf) => rows.length > 0 && [h("h2", title), meters(rows, "cached", noteOf)];
  const dearest = largest(causes, (cause) => cause.cost_lost_usd);
  return [
    h("h2", `Where the ${plural(tokens.total_tokens, "token")} went`),
    h(".faint", tokens.note),
    meters(tokens.shares, "call", (row) => `${(100 * row.share).toFixed(1)}%`),
    h("h2", "Why the cache missed"),
    causes.length ? causes.map((cause) => causeCard(session, cause, dearest)) : h(".faint", "No miss was found."),
    silent > 0 && h(".faint", `For ${plural(silent, "call")} it is unknown: the provider gave no cache counts.`),
    section("Tool schemas", tokens.tool_schemas, calls),
    section("MCP servers", tokens.mcp_servers, calls),
    section("Tool results", tokens.tool_results, (row) => row.calls > 0 && calls(row)),
  ];
}

function explainView(session, container) {
  const draw = drawer(container, (explanation) => {
    if (!explanation) return h("p.faint", "Working it out…");
    const {findings, tokens} = explanation;
    return h(".column",
      h("h2", "Findings"),
      findings.length ? shortened(".findings", findings, 15, "finding", (shown) => shown.map((each) => findingRow(session, each)))
        : h(".faint", "No loop, failure, jump in context or slow step."),
      tokens.total_tokens ? tokenSections(explanation, session) : h("p.faint", "No call in this session has reported its tokens."));
  });
  return {update: () => draw(session.explanation)};
}
