// Routing and live updates. An address is #/SESSION/VIEW/TARGET?q=WORDS&in=PART, and #/ is the overview.
//
// A screen is a view with its element. The screens of recent sessions are kept, with their folds and zoom,
// and each entry in the browser's history has its own scroll position.

const VIEWS = new Map([
  ["conversation", ["Conversation", conversationView]],
  ["timeline", ["Timeline", timelineView]],
  ["chart", ["Context and cost", chartView]],
  ["request", ["Requests", requestView]],
  ["explain", ["Explain", explainView]],
  ...(EMBEDDED ? [] : [["compare", ["Compare", compareView]]]),
]);
const SESSIONS_KEPT = 8;

const app = {session: null, screen: null, entry: null, recent: new Map(), places: new Map(), work: Promise.resolve()};

/** One task at a time, so that a slow answer never lands on another session's view. */
function enqueue(task) {
  app.work = app.work.then(task).then(() => "", (error) => {
    if (error instanceof Refusal) return error.message;
    reportError(error);
    return `This could not be drawn, which is a fault in relay: ${error.message}`;
  }).then((problem) => {
    byId("notice").hidden = !problem;
    if (byId("notice").textContent !== problem) show(byId("notice"), problem);
  });
  return app.work;
}

function address() {
  const decoded = (part) => { try { return decodeURIComponent(part); } catch { return part; } };
  const [path, query] = location.hash.split("?"), search = new URLSearchParams(query);
  const [, named, view, target] = path.split("/").map(decoded);
  const id = EMBEDDED?.session.header.id || named;
  return {id, view: VIEWS.has(view) ? view : "conversation", target, words: search.get("q")?.trim(), part: search.get("in")};
}

/** Going to where one already is brings it back into sight. */
function go(hash) {
  if (hash === location.hash) enqueue(() => app.screen?.view.reveal?.(address()));
  else location.hash = hash;
}

function newScreen(makeView) {
  const element = h("section", {id: "view", tabindex: -1});
  return {element, view: makeView(element), version: -1, place: []};
}

function leaveScreen() {
  const screen = app.screen;
  if (!screen) return;
  const scrollers = [screen.element, ...screen.element.querySelectorAll(".tracks")];
  screen.place = scrollers.map((each) => [each, each.scrollLeft, each.scrollTop]);
  screen.view.leave?.();
  if (app.session?.isPartial) return;  // its offsets will not hold once the rest is drawn
  app.places.set(app.entry, screen.place.map(([, ...offsets]) => offsets));
}

function mount(screen, session = null) {
  Object.assign(app, {screen, session});
  if (byId("view") !== screen.element) {
    byId("view").replaceWith(screen.element);
    for (const [scroller, left, top] of screen.place) scroller.scrollTo(left, top);
    if (screen.version >= 0) screen.view.resize?.();
  }
  if (!document.activeElement.closest("input, select, #view")) screen.element.focus({preventScroll: true});
  if (!session) clearHeader();
  const tab = ([name, [title]]) => h("a", {href: linkTo(session.id, name), "aria-current": String(name === address().view)}, title);
  show(byId("tabs"), session && [...VIEWS].map(tab));
  byId("home").ariaCurrent = String(screen === app.overview);
  sidebar.highlight();
}

/** No view: the next poll tries the address again. */
function showMessage(...content) {
  mount(newScreen((element) => { show(element, content); return {}; }));
  app.screen = null;
}

function showGone(id, error) {
  if (!error.isGone) throw error;
  app.recent.delete(id);
  sidebar.forgetHitsIn(id);
  if (app.gone !== id || app.screen) showMessage(empty("That session is not here", error.message));
  app.gone = id;
}

async function opened(where) {
  const known = app.recent.get(where.id) || {session: new Session(where.id), screens: new Map()};
  const {session} = known, target = where.view === "conversation" ? where.target : undefined;
  if (!session.header || (session.isPartial && !session.nodes.has(target))) await session.loadAround(target);
  else if (session !== app.session) await session.update();
  if (where.view !== "conversation") await session.loadAll();
  app.recent.delete(session.id);
  if (session.wasReplaced) return opened(where);
  app.recent.set(session.id, known);
  if (app.recent.size > SESSIONS_KEPT) app.recent.delete(app.recent.keys().next().value);
  return known;
}

async function openSession(where) {
  const isAnother = where.id !== app.session?.id && where.id !== app.gone;
  if (isAnother && !app.recent.has(where.id)) showMessage(h("p.faint", "Loading…"));
  const {session, screens} = await opened(where);
  if (where.view !== "conversation" && !session.explanation) await session.explain();
  if (!screens.has(where.view)) screens.set(where.view, newScreen((element) => VIEWS.get(where.view)[1](session, element)));
  drawHeader(session);
  mount(screens.get(where.view), session);
  app.gone = undefined;
}

async function route() {
  const where = address();
  leaveScreen();
  if (!history.state) history.replaceState(Math.random(), "");
  const place = history.state !== app.entry && app.places.get(history.state);
  app.entry = history.state;
  try {
    if (where.id) await openSession(where);
    else mount(app.overview ||= newScreen(overviewView));
  } catch (error) {
    if (!error.isGone) showMessage();
    return showGone(where.id, error);
  }
  await freshen();
  await app.screen.view.reveal?.(where);
  if (place) restore(app.screen.element, place);
  queueNextPart();
}

/** Only one part is ever in the queue, so that the reader never waits for more. */
function queueNextPart() {
  app.nextPart ??= enqueue(loadNextPart);
}

async function loadNextPart() {
  const {session} = app;
  app.nextPart = null;
  if (!session?.isPartial) return explain();
  try {
    await session.loadMore();
  } catch (error) {
    return showGone(session.id, error);
  }
  await freshen();
  queueNextPart();
}

function restore(element, place) {
  const scrollers = [element, ...element.querySelectorAll(".tracks")];
  scrollUntilStill(element, () => place.forEach(([left, top], index) => scrollers[index]?.scrollTo(left, top)));
}

/** Draws what the screen has not yet seen. */
async function freshen() {
  const {screen, session} = app;
  if (!session) return screen?.view.update();
  drawHeader(session);
  if (screen.version === session.version) return;
  const changed = session.changedSince(screen.version);
  screen.version = session.version;
  await screen.view.update(changed);
}

async function explain() {
  if (!app.session || app.session.isExplained) return;
  await app.session.explain();
  await freshen();
}

async function poll() {
  await sidebar.refresh();
  if (!app.screen) return route();
  if (!app.session) return freshen();
  const session = app.session;
  if (session.isPartial) return queueNextPart();  // in case a part was refused
  try {
    const hasChanged = await session.update();
    if (session.wasReplaced) return await route();
    await freshen();
    if (!hasChanged || address().view === "explain") await explain();
  } catch (error) {
    showGone(session.id, error);
  }
}

addEventListener("hashchange", () => enqueue(route));
addEventListener("resize", () => app.screen?.view.resize?.());
addEventListener("click", (event) => {
  if (event.target.closest?.("a")?.getAttribute("href") === location.hash) go(location.hash);
});
byId("sidebar").hidden = Boolean(EMBEDDED);

(async () => {
  await enqueue(EMBEDDED ? route : poll);
  while (!EMBEDDED) {
    await new Promise((resolve) => setTimeout(resolve, 1000));
    if (!document.hidden) await enqueue(poll);
  }
})();
