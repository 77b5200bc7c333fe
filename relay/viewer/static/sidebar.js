// The session list, and search.

const FIRST_SESSIONS = 100, FIRST_HITS = 50;

const sidebar = {
  limit: FIRST_SESSIONS,
  found: {text: "", hits: [], limit: FIRST_HITS},
  items: new Map(),  // by key: an element, and what draws it

  async refresh() {
    const text = byId("search").value.trim(), sort = filters.values().sort;
    const list = await ask("sessions", {limit: this.limit, ...(text ? {text} : {...filters.query(), sort})});
    if (text !== this.found.text) await this.search(text, FIRST_HITS);  // hits hold still while they are being read
    Object.assign(this, {stored: list.stored, launchers: list.launchers, lacking: list.lacking});
    this.latest ||= largest(list.sessions, (row) => Date.parse(row.updated_at));
    this.listed = JSON.stringify(list);
    byId("choosing").hidden = Boolean(text);
    this.place([...this.sessionItems(list, !text && !sort), ...this.hitItems(), ...this.notes(list, text)]);
    this.highlight();
  },

  async search(text, limit) {
    const hits = text ? await ask("search", {text, limit: limit + 1}) : [];
    this.found = {text, limit, hits: hits.slice(0, limit), hasMore: hits.length > limit};
  },

  /** Each item is its key, a function that makes its element, one that fills it, and the data for that. */
  * sessionItems({sessions, total}, byDay) {
    this.hasWholeDollars = dearestOf(sessions) >= 1;
    let lastDay;
    for (const row of sessions) {
      const day = byDay && DATE.format(Date.parse(row.updated_at));
      if (day && day !== lastDay) yield [`day ${day}`, () => h("h3.day"), String, day];
      lastDay = day;
      yield [`session ${row.id}`, () => h("a.entry", {href: linkTo(row.id), "data-session": row.id}), sessionEntry, row, this.hasWholeDollars, byDay];
    }
    const onclick = () => { this.limit *= 3; enqueue(() => this.refresh()); };
    if (total > sessions.length) yield ["more sessions", () => h("button", {onclick}), String, `Show more of ${count(total)}`];
  },

  * hitItems() {
    const {text, hits, hasMore} = this.found;
    if (hits.length) yield ["hits", () => h("h3.day"), String, (hasMore ? "The newest " : "") + plural(hits.length, "passage")];
    for (const [index, hit] of hits.entries()) {
      const href = `${linkTo(hit.session, "conversation", hit.scope)}?${new URLSearchParams({q: text, in: hit.kind})}`;
      yield [`hit ${index} ${href}`, () => h("a.entry.hit", {href}), hitEntry, hit, text];
    }
    const onclick = () => enqueue(async () => { await this.search(this.found.text, this.found.limit * 3); await this.refresh(); });
    if (hasMore) yield ["more hits", () => h("button", {onclick}), String, "Show more passages"];
  },

  * notes({total, stored}, text) {
    if (total || this.found.hits.length) return;
    const why = stored ? "No session passes these filters." : "No sessions yet.";
    yield ["note", () => h(".faint"), String, text ? "Nothing found. A word matches from its start." : why];
  },

  /** Elements are kept, and live sessions do not change places under the mouse. */
  place(wanted) {
    const list = byId("sessions"), before = this.items, choice = JSON.stringify(filters.values());
    this.items = new Map(wanted.map(([name, create, build, ...data]) => {
      const element = before.get(name)?.element || create();
      const draw = before.get(name)?.draw || drawer(element, build);
      draw(...data);
      return [name, {element, draw}];
    }));
    const elements = [...this.items.values()].map((item) => item.element);
    const areTheSame = elements.length === list.children.length && elements.every((element) => element.isConnected);
    const isInOrder = elements.every((element, index) => list.children[index] === element);
    const holdsStill = isInOrder || (list.matches(":hover") && choice === this.choice);
    if (!(areTheSame && holdsStill)) redraw(list, elements);
    this.choice = choice;
  },

  entries: () => [...byId("sessions").querySelectorAll(".entry")],

  highlight() {
    const entries = this.entries(), hits = entries.filter((entry) => entry.hash === location.hash && !entry.dataset.session);
    const hit = hits.includes(this.current) ? this.current : hits[0];
    this.current = hit || entries.find((entry) => app.session && entry.dataset.session === app.session.id);
    for (const entry of entries) entry.ariaCurrent = String(entry === this.current);
  },

  step(by) {
    const entries = this.entries(), next = entries[entries.indexOf(this.current) + by];
    if (!next) return;
    this.current = next;
    next.click();
    next.scrollIntoView({block: "nearest"});
  },

  forgetHitsIn(session) { this.found.hits = this.found.hits.filter((hit) => hit.session !== session); },
};

function sessionEntry(row, hasWholeDollars, isUnderItsDay) {
  const cost = row.cost_usd === null ? row.unpriced_calls > 0 && "unpriced" : costOf(row, Number(hasWholeDollars));
  const when = (isUnderItsDay ? TIME : MOMENT).format(Date.parse(row.updated_at));
  const badges = [statusBadge(row.status), failureBadge(failuresOf(row)), lossBadge(row), ...row.tags.map((tag) => badge(tag, "tag"))].filter(Boolean);
  return [
    h(".row", h(".title.clip.grow", row.title || row.id), h("span.faint", {title: caveats(row).join("\n")}, cost)),
    h(".faint", {title: row.project}, dotted(folderName(row.project), row.agent, when), h("span.calls", ` · ${plural(row.model_calls, "call")}`)),
    badges.length > 0 && h(".badges", badges),
  ];
}

function hitEntry(hit, text) {
  const snippet = h(".snippet", hit.snippet);
  markWords(snippet, text);
  return [
    h(".title.clip", hit.title || hit.session),
    snippet,
    h(".faint", dotted(hit.kind, oneLine(hit.step, 60), folderName(hit.project), MOMENT.format(Date.parse(hit.at)))),
  ];
}
