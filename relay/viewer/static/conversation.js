// The conversation. Each step has its own element, so a live update redraws only what changed.

const PAUSE_WORTH_A_LABEL = 600, SPANS_IN_A_BATCH = 50;

function conversationView(session, container) {
  const elements = new Map(), turns = [];
  const spoken = new Set();  // tasks whose answer is already shown as a call's text
  const lead = h(".lead"), column = h(".column", lead);
  const drawLead = drawer(lead, (findings, files) => leadOf(session, findings, files));
  let revealed = {}, wasPartial = false;

  function partsOf(node) {
    if (elements.has(node.id)) return elements.get(node.id);
    const isNested = node.kind === "subagent" || node.kind === "side";
    const parts = {own: h(isNested ? "summary.own" : ".own"), before: h(""), children: h(".children"), after: h("")};
    parts.whole = h(isNested ? `details.nested.${node.kind}` : `.${node.kind}`, parts.own, parts.before, parts.children, parts.after);
    elements.set(node.id, parts);
    if (isNested) show(parts.before, promptOf(node));
    const parent = session.nodes.get(node.parent), siblings = parent ? partsOf(parent).children : column;
    insertInOrder(parent?.kind === "turn" ? batchFor(siblings, node.index) : siblings, parts.whole, node.index);
    if (node.kind === "turn") noteTurn(node);
    return parts;
  }

  /** A turn may be loaded before the one that it follows. */
  function noteTurn(turn) {
    const number = Number(turn.name.split(" ")[1]);
    turns[number] = turn.id;
    for (const later of [number, number + 1]) {
      const [previous, next] = [later - 1, later].map((each) => session.nodes.get(turns[each]));
      const pause = previous && next && next.start - previous.start - previous.seconds;
      if (pause >= PAUSE_WORTH_A_LABEL) insertInOrder(column, h(".pause.faint", `${duration(pause)} later`), next.index - 0.5);
    }
  }

  function draw(node) {
    const parts = partsOf(node);
    const wasOpen = parts.own.querySelector("details")?.open;
    parts.whole.classList.toggle("failed", Boolean(node.failed));
    redraw(parts.own, STEPS[node.kind](session, node));
    if (wasOpen) parts.own.querySelector("details")?.unfold();
    if (node.answer && !spoken.has(node.id)) show(parts.after, found("answer", prose("", node.answer)));
    if (node.id === revealed.target) markTarget();
  }

  function update(nodes) {
    const isAtEnd = container.scrollTop > 0 && container.scrollHeight - container.scrollTop - container.clientHeight < 40;
    const isFollowing = isAtEnd && !wasPartial;  // the end of what is loaded is no place to follow from
    const anchor = wasPartial && stepInSight(container, elements.get(revealed.target)?.own);
    const anchorTop = anchor && anchor.getBoundingClientRect().top;
    wasPartial = session.isPartial;
    for (const node of nodes.filter((each) => each.text)) {
      spoken.add(node.parent);
      elements.get(node.parent)?.after.replaceChildren();
    }
    nodes.forEach(draw);
    drawLead(session.explanation?.findings || [], session.header.files);
    if (!elements.size) show(container, empty("Nothing has been said yet", "Turns appear here as they happen."));
    else if (!column.isConnected) show(container, column);
    if (anchor) container.scrollTop += anchor.getBoundingClientRect().top - anchorTop;
    if (isFollowing && nodes.length) scrollToEnd(container);
  }

  function markTarget() {
    const {target, words, part} = revealed, parts = elements.get(target);
    unmark(column);
    return parts && words && markHit([parts.own, parts.before, parts.after], part, words);
  }

  function reveal(where) {
    const parts = elements.get(where.target);
    revealed = where;
    column.querySelector(".target")?.classList.remove("target");
    for (let each = parts?.whole; each; each = each.parentElement) if (each.tagName === "DETAILS") each.open = true;
    parts?.own.querySelector(":scope > details")?.unfold();
    const mark = markTarget();
    if (!parts) return;
    parts.whole.classList.add("target");
    scrollUntilStill(container, () => (mark?.isConnected ? mark : parts.own).scrollIntoView({block: mark || parts.own.offsetHeight < 300 ? "center" : "start"}));
  }

  /** The browser forgets the heights of what leaves the page, and a scroll position means little without them. */
  function leave() {
    const batches = [...column.querySelectorAll(".turn > .children > .batch")];
    const heights = batches.map((batch) => batch.getBoundingClientRect().height);
    batches.forEach((batch, index) => { batch.style.containIntrinsicHeight = `auto ${heights[index]}px`; });
  }

  return {update, reveal, leave};
}

/** Lays open as much of a step as it takes to show the words. */
function markHit(areas, name, words) {
  const parts = areas.flatMap((area) => [...area.querySelectorAll("[data-part]")]);
  const part = parts.find((each) => each.dataset.part === name) || areas[0];
  const lacksAWord = () => words.trim().split(/\s+/).some((word) => !patternOf(word).test(part.textContent));
  if (lacksAWord()) for (const each of part.querySelectorAll("details")) each.unfold();
  if (lacksAWord()) for (const each of part.querySelectorAll("button.more")) each.click();
  if (lacksAWord()) for (const each of part.querySelectorAll(".prose")) each.showAsWritten?.();
  const mark = markWords(part, words) || (part === areas[0] ? undefined : markWords(areas[0], words));
  mark?.closest("details")?.unfold?.();
  return mark;
}

function leadOf(session, findings, files) {
  const more = findings.length > 3 && h("a.link.faint", {href: linkTo(session.id, "explain")}, `All ${count(findings.length)} findings`);
  return [
    findings.length > 0 && h(".findings", findings.slice(0, 3).map((each) => findingRow(session, each)), more),
    files.length > 0 && fold(".aside.files", `${plural(files.length, "file")} changed`, () => h("pre", files.join("\n"))),
  ];
}

/** Steps arrive in any order, since a session is loaded from one step outward. */
function insertInOrder(container, element, order) {
  let before = container.lastElementChild;
  while (before?.order > order) before = before.previousElementSibling;
  element.order = order;
  return container.insertBefore(element, before ? before.nextSibling : container.firstChild);
}

/** The browser skips what is off screen, at a cost for each thing skipped. So a long turn is drawn in batches. */
function batchFor(container, index) {
  const order = Math.floor(index / SPANS_IN_A_BATCH);
  return [...container.children].find((batch) => batch.order === order) || insertInOrder(container, h(".batch"), order);
}

/** The step that must stay where it is while others are added above: the preferred one, or else the first in sight. */
function stepInSight(container, preferred) {
  const view = container.getBoundingClientRect();
  const isInSight = (each) => each.getBoundingClientRect().bottom > view.top && each.getBoundingClientRect().top < view.bottom;
  const firstIn = (element) => (element.matches(".own") ? element : [...element.children].filter(isInSight).map(firstIn).find(Boolean));
  return preferred && isInSight(preferred) ? preferred : firstIn(container);
}
