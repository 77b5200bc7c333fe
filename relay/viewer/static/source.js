// Where the data comes from: the server, or the exported file itself.

const EMBEDDED = JSON.parse(byId("embedded").textContent);

async function ask(route, query) {
  const token = new URLSearchParams(location.search).get("token");
  const response = await fetch(`/api/${route}?${new URLSearchParams(query)}`, {headers: {"x-nemo-relay-token": token}});
  if (!response.ok) throw new RangeError(await response.text());
  return response.json();
}

const source = EMBEDDED ? {
  session: async () => EMBEDDED.session,
  explain: async () => EMBEDDED.explain,
  request: async (id, call) => ({...EMBEDDED.requests[call - 1], parts: EMBEDDED.parts}),
} : {
  session: (id, after) => ask("session", {id, after}),
  explain: (id) => ask("explain", {id}),
  request: (id, call) => ask("request", {id, call}),
  sent: (id, call) => ask("sent", {id, call}),
};

class Session {
  nodes = new Map();
  calls = [];
  events = 0;
  misses = new Map();
  explanation = null;

  constructor(id) { this.id = id; }

  /** Takes in what has happened since the last time, and returns the nodes that changed. */
  async update() {
    const {header, nodes, events} = await source.session(this.id, this.events);
    Object.assign(this, {header, events, id: header.id});
    for (const node of nodes) {
      node.start = Date.parse(node.started_at) / 1000;
      this.nodes.set(node.id, node);
      if (node.kind === "call") this.calls[node.call - 1] = node;
    }
    return nodes;
  }

  /** Returns the calls that are newly known to have missed the cache. */
  async explain() {
    const before = this.misses;
    this.explainedEvents = this.events;
    this.explanation = await source.explain(this.id);
    this.misses = new Map(this.explanation.cache_misses.map((miss) => [miss.call, miss]));
    return [...this.misses.keys()].filter((call) => !before.has(call)).map((call) => this.calls[call - 1]).filter(Boolean);
  }

  /** The subagent or side task that a node is part of, if any. */
  speakerOf(node) {
    while (node && node.kind !== "subagent" && node.kind !== "side") node = this.nodes.get(node.parent);
    return node;
  }
}
