// This session beside another, as `relay diff` aligns them. The other is A, on the left.

const FIGURES = [
  ["Model", (side) => side.model],
  ["Turns", (side) => count(side.turns)],
  ["Model calls", (side) => count(side.model_calls)],
  ["Tool calls", (side) => count(side.tool_calls)],
  ["Failures", (side) => count(side.failures)],
  ["Tokens", (side) => `${count(side.prompt_tokens)} in · ${count(side.completion_tokens)} out`],
  ["Cost", (side, beside) => costOf(side, beside)],
  ["Time", (side) => duration(side.seconds)],
  ["Changed files", (side) => oneLine(side.files.join(", "), 600) || "none"],
];

/** One side's part of a text that both have. */
function ownWords(text, other, isA) {
  const pieces = other !== undefined && (isA ? wordChanges(text, other) : wordChanges(other, text));
  return pieces ? changedText(pieces.filter((piece) => !(isA ? piece.added : piece.removed))) : longText("pre", text, 1500);
}

function stepCell(side, step, twin, pair, isA) {
  if (!step) return h(".cell.absent");
  const name = step.kind === "call" ? step.step.split(", ").at(-1) : step.name || step.kind;
  const figures = dotted(step.tokens && plural(step.tokens, "token"), step.cost_usd && dollars(step.cost_usd), step.seconds !== null && duration(step.seconds));
  const isShown = (field) => step[field] && (twin ? pair.differs_in.includes(field) : field === "text" && step.kind !== "tool");
  const details = ["text", "result"].filter(isShown).map((field) => [field === "result" && h(".label", "Result"), ownWords(step[field], twin?.[field], isA)]);
  return h(`.cell${step.depth ? ".within" : ""}`,
    h(".row", h("a.number.clip", {href: linkTo(side.id, "conversation", step.scope)}, name),
      h("span.clip.grow", !isShown("text") && oneLine(step.subject || step.text)), h("span.faint", figures)),
    details, step.error && longText(".error.prose", step.error, 200));
}

function comparisonOf({a, b, first_difference: first, steps}) {
  const pairRow = (pair) => h(`.sides.${pair.change}`, stepCell(a, pair.a, pair.b, pair, true), stepCell(b, pair.b, pair.a, pair, false));
  const runs = [];
  for (const pair of steps) {
    if (pair.change === "same" && runs.at(-1)?.[0].change === "same") runs.at(-1).push(pair);
    else runs.push([pair]);
  }
  const drawn = (run) => (run.length > 5
    ? [fold(".card", h("span.faint", `${plural(run.length - 2, "step")} the same`), () => run.slice(0, -2).map(pairRow)), run.slice(-2).map(pairRow)]
    : run.map(pairRow));
  const title = (side) => h("a.link", {href: linkTo(side.id)}, oneLine(side.title, 60), " ", h("span.faint", oneLine(side.id, 24)));
  return [
    h("h2", first === null ? `Their ${plural(steps.length, "step")} ${steps.length === 1 ? "is" : "are"} the same` : `They first differ at ${(steps[first].a || steps[first].b).step}`),
    h("table.compared", h("tr", h("td"), [a, b].map((side) => h("td", title(side)))),
      FIGURES.map(([name, figure]) => h("tr", h("td.faint", name), [a, b].map((side) => h("td", figure(side, dearestOf([a, b]))))))),
    shortened("", runs, 200, "row", (shown) => shown.map(drawn)),
  ];
}

function compareView(session, container) {
  const toolbar = h(".toolbar"), body = h("");
  const drawBody = drawer(body, (found) => (typeof found === "string" ? empty("Nothing to compare", found) : comparisonOf(found)));
  let other;

  async function draw() {
    const rows = (await ask("sessions", {limit: 200})).sessions.filter((row) => row.id !== session.id);
    const label = (row) => dotted(oneLine(row.title, 50) || row.id, MOMENT.format(Date.parse(row.updated_at)), row.id.slice(-6));
    const chooser = {name: "other", "aria-label": "Compare with", onchange: (event) => go(linkTo(session.id, "compare", event.target.value))};
    if (!toolbar.isConnected) show(container, h(".column", toolbar, body));
    redraw(toolbar, h("select.grow", chooser, h("option", {value: ""}, "Compare with…"),
      rows.map((row) => h("option", {value: row.id, selected: row.id === other}, label(row)))));
    drawBody(other ? await ask("diff", {id: session.id, other}).catch((error) => error.message) : "Choose another session.");
  }

  return {
    reveal({target}) { other = target || other || session.header.metadata.replay_of; return draw(); },
    update: (nodes) => other && nodes.length > 0 && draw(),
  };
}
