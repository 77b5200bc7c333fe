// What a period cost, and what could be saved. It covers the sessions that the list's filters choose.

const PERIODS = [[1, "Today"], [7, "7 days"], [30, "30 days"], [0, "All time"]];
const SECONDS_BETWEEN_SUMS = 5;

function welcome() {
  const {lacking} = sidebar;
  return empty("Nothing has been recorded yet", lacking && h("p", h("b", lacking[0].toUpperCase() + lacking.slice(1))),
    h("", "Run one of these. The session appears here as it happens."),
    h("pre", ["relay demo", ...sidebar.launchers, "relay run -- python app.py"].join("\n")));
}

/** Days with no spend get a bar too, unless there are years of them. */
function everyDay(days, from, to) {
  const spent = new Map(days.map((day) => [day.group, day])), filled = [];
  const last = [to, days.at(-1).group].filter(Boolean).sort().at(-1);
  for (let day = from || days[0].group; day <= last; day = dayOf(startOfDay(day, 1))) {
    if (filled.push(spent.get(day) || {group: day, cost_usd: 0, sessions: 0, model_calls: 0}) > 1500) return days;
  }
  return filled;
}

function daysChart(days, width, pointer) {
  const dearest = dearestOf(days), named = (day) => DATE.format(startOfDay(day.group));
  const readout = h(".readout.faint", {"aria-live": "polite"}, `${named(days[0])} to ${named(days.at(-1))}`);
  const short = new Intl.DateTimeFormat(undefined, {month: "short", day: "numeric"});
  return [
    plot({
      title: "Cost by day", width, height: 170, items: days, pointer, labelWidth: 54, format: axisDollars,
      series: [["cost", (day) => [0, day.cost_usd || 0]]],
      labelOf: (day) => short.format(startOfDay(day.group)),
      onPoint: (day) => show(readout, dotted(named(day), costOf(day, dearest), plural(day.sessions, "session"), plural(day.model_calls, "call"))),
      onOpen: (day) => filters.set({since: day.group, until: day.group}),
    }),
    readout,
  ];
}

function costTable(title, rows, nameOf, beside) {
  const most = dearestOf(rows) || 1;
  const line = (row) => h("tr", h("td", nameOf(row)), h("td", meter("cost", (row.cost_usd || 0) / most)), h("td", costOf(row, beside)));
  return h("", h("h2", title), shortened("", rows, 6, "row", (shown) => h("table.costs", shown.map(line))));
}

function savingCard(saving, beside) {
  const evidence = (each) => h("a.evidence", {href: linkTo(each.session, each.scope ? "conversation" : "explain", each.scope)},
    h("span", oneLine(each.title, 50) || each.session), " · ", each.summary);
  return h(".saving",
    h("b.amount", dollars(saving.cost_usd, beside)),
    h(".grow", h("b", saving.summary), " ", h("span.faint", dotted(plural(saving.tokens, "token"), plural(saving.sessions, "session"))),
      h("", saving.advice), saving.evidence.map(evidence)));
}

function savingsOf(found) {
  if (typeof found === "string") return h(".faint", found);
  if (!found.savings.length) return h(".faint", "Nothing stands out: no unused schemas, large results, recurring cache misses or loops.");
  const dearest = dearestOf(found.savings);
  return [
    h(".faint", "Estimates, which overlap: a loop also carries its schemas."),
    shortened("", found.savings, 5, "saving", (shown) => shown.map((each) => savingCard(each, dearest))),
  ];
}

function overviewView(container) {
  const heading = h(".toolbar"), sums = h(""), savings = h("");
  const column = h(".column.overview", heading, sums, h("h2", "What to change"), savings);
  const welcoming = h(""), drawWelcome = drawer(welcoming, welcome);
  const drawSavings = drawer(savings, savingsOf);
  const pointer = {};
  let period, summed = {}, advising = Promise.resolve();

  const drawHeading = drawer(heading, (chosen, hasDates, filtered) => {
    const choose = (days) => () => { period = days; filters.set({since: "", until: ""}); };
    const button = ([days, name]) => h("button", {name, onclick: choose(days), "aria-pressed": String(days === chosen && !hasDates)}, name);
    return [h("h1", "Overview"), h("span.faint.grow", filtered), h(".buttons", PERIODS.map(button))];
  });

  const drawSums = drawer(sums, ({total, days, projects, models, dearest}, from, to, width) => {
    column.classList.toggle("idle", !total.model_calls);
    if (!total.model_calls) return empty("No model calls here", "Choose a longer period, or clear the filters.");
    const beside = total.cost_usd;
    const project = ({group}) => (group ? h("button.plain", {title: group, onclick: () => filters.set({project: group})}, folderName(group)) : "No project");
    const session = (row) => h("a.link", {href: linkTo(row.id)}, oneLine(row.title, 70) || row.id, " ",
      h("span.faint", dotted(folderName(row.project), MOMENT.format(Date.parse(row.updated_at)))));
    return [
      h(".stats", stat(costOf(total), "cost"), stat(count(total.sessions), nounFor(total.sessions, "session")),
        stat(count(total.model_calls), nounFor(total.model_calls, "model call")),
        stat(COMPACT.format(total.prompt_tokens), dotted(`${nounFor(total.prompt_tokens, "token")} in`, cachedShare(total))),
        stat(COMPACT.format(total.completion_tokens), `${nounFor(total.completion_tokens, "token")} out`), lossBadge(total)),
      caveats(total).map((text) => h(".faint", text)),
      h("h2", "Cost by day"),
      daysChart(everyDay(days, from, to), width, pointer),
      h(".pair", costTable("By project", projects, project, beside), costTable("By model", models, (row) => row.group || "Unknown", beside)),
      h(".dearest", costTable("Costliest sessions", dearest.filter((row) => row.model_calls), session, beside)),
    ];
  });

  function range() {
    const {since, until} = filters.values(), today = dayOf(new Date());
    if (since || until || !period) return {since, until};
    return {since: dayOf(startOfDay(today, 1 - period)), until: "", today};
  }

  /** Reading many sessions is slow, so nothing waits for it, and only the latest wish is met. */
  function advise(query, isAnother) {
    const wish = summed;
    if (isAnother) drawSavings("Working it out…");
    advising = advising.then(async () => {
      if (wish !== summed) return;
      const found = await ask("savings", query).catch((error) => error.message);
      if (wish.chosen === summed.chosen) drawSavings(found);
    });
  }

  async function update() {
    const wanted = sidebar.stored ? column : welcoming;
    if (!wanted.isConnected) show(container, wanted);
    if (!sidebar.stored) return drawWelcome(sidebar.lacking);
    period ??= Date.now() - sidebar.latest < 6 * 86400000 ? 7 : 0;
    const {since, until, today} = range(), query = filters.query({since, until});
    const wish = {chosen: JSON.stringify(query), listed: sidebar.listed, at: performance.now()};
    const isAnother = wish.chosen !== summed.chosen;
    const isStale = wish.listed !== summed.listed && wish.at - summed.at > SECONDS_BETWEEN_SUMS * 1000;
    drawHeading(period, Boolean(since || until) && !today, filters.described());
    if (isAnother || isStale) {
      summed = {...wish, overview: await ask("overview", query)};
      advise(query, isAnother);
    }
    drawSums(summed.overview, since, until || today, column.clientWidth);
  }

  return {update, resize: () => enqueue(update)};
}
