// One session's steps, kept up to date. Each notes the version in which its drawing last changed.
//
// A long session is loaded from one step outward: first a window around it, and then the rest in parts.
// What changes meanwhile comes with the first update after that, which asks for all since the window's revision.

const SPANS_AT_ONCE = 500;

class Session {
  nodes = new Map();
  calls = [];
  events = 0;
  version = 0;
  dearestCall = 0;
  misses = new Map();
  explanation = null;
  #loaded = {start: 0, stop: 0, of: 0, centre: 0};

  constructor(id) { this.id = id; }

  /** Loads the steps around the one with this id, or the first ones. */
  async loadAround(target = "") {
    const answer = await source.window(this.id, target);
    if (this.header) return this.#takeNew(answer.nodes);
    const [start, stop] = answer.window;
    this.#loaded = {start, stop, of: answer.spans, centre: (start + stop) / 2};
    this.#takeAnswer(answer);
  }

  /** Loads the part that is nearest to the first window. */
  async loadMore() {
    const loaded = this.#loaded, {start, stop, of, centre} = loaded;
    const goesBack = start > 0 && (stop >= of || centre - start <= stop - centre);
    const part = goesBack ? [Math.max(0, start - SPANS_AT_ONCE), start] : [stop, Math.min(of, stop + SPANS_AT_ONCE)];
    this.#takeNew(await source.spans(this.id, ...part));
    Object.assign(loaded, {start: Math.min(start, part[0]), stop: Math.max(stop, part[1])});
  }

  async loadAll() {
    while (this.isPartial) await this.loadMore();
  }

  /** Takes in what has happened since the last time. Returns whether anything has. */
  async update() {
    if (this.isPartial) return false;
    const answer = await source.changes(this.id, this.events);
    this.wasReplaced = answer.events < this.events || answer.header.started_at !== this.header.started_at;
    this.#takeAnswer(answer);
    return answer.nodes.length > 0;
  }

  #takeAnswer({header, nodes, events, status, tags}) {
    const statusChanged = status !== this.status;
    Object.assign(this, {header, events, status, tags, id: header.id});
    this.#takeAll(nodes);
    if (statusChanged) this.#touch((node) => node.seconds === undefined);
  }

  #takeNew(nodes) { this.#takeAll(nodes.filter((node) => !this.nodes.has(node.id))); }

  #takeAll(nodes) {
    const hadWholeDollars = this.dearestCall >= 1;
    if (nodes.length) this.version++;
    for (const node of nodes) this.#take(node);
    if (this.dearestCall >= 1 && !hadWholeDollars) this.#touch(() => true);  // costs now have fewer decimals
  }

  /** Has these steps drawn again. */
  #touch(isAffected) {
    this.version++;
    for (const node of this.nodes.values()) if (isAffected(node)) node.version = this.version;
  }

  #take(node) {
    const old = this.nodes.get(node.id) || {failuresWithin: 0, waitedWithin: 0};
    const {failuresWithin, waitedWithin, hasChildren} = old;
    Object.assign(node, {failuresWithin, waitedWithin, hasChildren, version: this.version, start: Date.parse(node.started_at) / 1000});
    this.nodes.set(node.id, node);
    if (node.kind === "call") this.calls[node.call - 1] = node;
    this.dearestCall = Math.max(this.dearestCall, node.cost_usd || 0);
    if (this.nodes.has(node.parent)) this.nodes.get(node.parent).hasChildren = true;
    const failures = Boolean(node.failed) - Boolean(old.failed);
    const waited = (node.waited_seconds || 0) - (old.waited_seconds || 0);
    for (let above = this.nodes.get(node.parent); above && (failures || waited); above = this.nodes.get(above.parent)) {
      above.failuresWithin += failures;
      above.waitedWithin += waited;
      above.version = this.version;
    }
  }

  get shareLoaded() { return this.#loaded.of ? (this.#loaded.stop - this.#loaded.start) / this.#loaded.of : 1; }

  get isPartial() { return this.shareLoaded < 1; }

  /** In the order of their starts. */
  get steps() { return [...this.nodes.values()].sort((a, b) => a.index - b.index); }

  get isExplained() { return this.explainedEvents === this.events; }

  async explain() {
    const before = this.misses, events = this.events;
    this.explanation = await source.explain(this.id);
    this.explainedEvents = events;
    this.misses = new Map(this.explanation.cache_misses.map((miss) => [miss.call, miss]));
    this.#touch((node) => node.kind === "call" && this.misses.has(node.call) && !before.has(node.call));
  }

  changedSince(version) { return this.steps.filter((node) => node.version > version); }

  /** The subagent or side task that a node is part of, if any. */
  speakerOf(node) {
    while (node && node.kind !== "subagent" && node.kind !== "side") node = this.nodes.get(node.parent);
    return node;
  }

  /** The failure after the step with this id, or before it. The last is followed by the first. */
  failureFrom(id, direction) {
    const nodes = direction > 0 ? this.steps : this.steps.reverse();
    const later = nodes.slice(nodes.findIndex((node) => node.id === id) + 1);
    return [...later, ...nodes].find((node) => node.failed);
  }

  isRunning(node) { return node.seconds === undefined && this.status === "live"; }

  /** Waiting for a person is told apart from work. */
  timeOf(node) {
    if (this.isRunning(node)) return node.awaits_person ? "waiting for a person…" : "running…";
    if (node.seconds === undefined) return "its end was not seen";
    const waited = node.waited_seconds && duration(node.waited_seconds);
    if (node.untimed) return waited ? `waited for a person, then ended, after ${waited}` : "its end was not seen";
    const waitedWithin = node.kind !== "call" && node.waitedWithin >= 1 && `, with ${duration(Math.min(node.waitedWithin, node.seconds))} of waiting for a person`;
    return dotted(duration(node.seconds) + (waitedWithin || ""), waited && `waited ${waited} for a person`);
  }

  usageOf(call) {
    if (call.replayed) return dotted("replayed", this.timeOf(call));
    const cached = call.cached_tokens ? ` (${count(call.cached_tokens)} cached)` : "";
    const tokens = call.prompt_tokens !== undefined && `${count(call.prompt_tokens)} in${cached} · ${count(call.completion_tokens)} out`;
    const cost = (call.unpriced || call.cost_usd !== undefined) && costOf(call, this.dearestCall);
    return dotted(tokens, cost, call.cost_basis === "agent" && "the agent's figure", this.timeOf(call));
  }
}
