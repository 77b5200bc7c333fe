// The timeline: a lane for the agent, one for each subagent, and one for side calls.

const ROW = 22, AXIS = 44, LANE_PADDING = 9, MARGIN = 10, MOST_ZOOM = 256;

/** When a step began, began to work, and ended. It may have waited for a person first. */
function spanOf(session, node) {
  const latest = Math.max(Date.parse(session.header.updated_at) / 1000, node.start);
  const working = node.awaits_person ? latest : node.start + (node.waited_seconds || 0);
  return {node, start: node.start, working, end: node.seconds === undefined ? latest : working + node.seconds};
}

const isBar = (node) => node.kind === "call" || node.kind === "tool";

/** A step that holds others is at work only while they are. */
function workOf({node, start, working, end}) {
  const isAtWork = isBar(node) && !(node.kind === "tool" && node.hasChildren);
  return [[start, start], isAtWork ? [working, end] : [end, end]];
}

function lanesOf(session, spans) {
  const lanes = new Map([["", {name: session.header.agent, about: session.header.model, kind: "root", spans: [], bars: []}]]);
  for (const span of spans) {
    const speaker = session.speakerOf(span.node), isSide = speaker?.kind === "side";
    const id = isSide ? " side" : speaker?.subagent_id ?? "";
    if (!lanes.has(id)) {
      const names = isSide ? {name: "Side calls", about: ""} : {name: speaker.name, about: dotted("Subagent", speaker.role !== speaker.name && speaker.role)};
      lanes.set(id, {...names, kind: speaker.kind, spans: [], bars: []});
    }
    if (isBar(span.node)) lanes.get(id).bars.push(span);
    else if (span.node.kind === "turn" || span.node === speaker) lanes.get(id).spans.push(span);
  }
  for (const lane of lanes.values()) {
    const freeAt = [];
    for (const bar of lane.bars.sort((a, b) => a.start - b.start)) {
      bar.row = freeAt.findIndex((time) => time <= bar.start + 0.005);
      if (bar.row < 0) bar.row = freeAt.length;
      freeAt[bar.row] = bar.end;
    }
    lane.height = Math.max(56, freeAt.length * ROW + 2 * LANE_PADDING);
    lane.top = (lane.height - freeAt.length * ROW) / 2;
  }
  return [...lanes.values()].sort((a, b) => (a.kind === "side") - (b.kind === "side"));
}

function timelineBar(session, {node, start, working, end}, x, y) {
  const name = node.kind === "call" ? `Call ${node.call}` : node.name;
  const label = name.split("__").at(-1);  // the tools of one MCP server begin alike
  const about = dotted(name, oneLine(node.subject, 80), node.kind === "call" ? session.usageOf(node) : session.timeOf(node), oneLine(node.error, 120));
  const width = Math.max(x(end) - x(working) - 1, node.failed ? 4 : 2), height = ROW - 2;
  return svg("a", {href: linkTo(session.id, "conversation", node.id), "aria-label": about}, svg("title", about),
    working > start && svg("rect.waiting", {x: x(start), y, width: Math.max(x(working) - x(start), 2), height, rx: 4}),
    svg(`rect.fill.is-${node.failed ? "failed" : node.kind}`, {x: x(working), y, width, height, rx: Math.min(4, width / 2)}),
    width > label.length * 7 + 10 && svg("text.on-bar", {x: x(working) + 6, y: y + 14}, label));
}

function pauseLabel(pause, waits) {
  const middle = (pause.start + pause.end) / 2;
  const isAWait = waits.some((span) => span.start <= middle && middle <= span.working);
  return `${duration(pause.end - pause.start)} ${isAWait ? "waiting for a person" : "idle"}`;
}

/** Returns the axis and the tracks beneath it. */
function timelinePictures(session, spans, lanes, width) {
  const clock = squeezedClock(spans.flatMap(workOf));
  const height = lanes.reduce((sum, lane) => sum + lane.height, 0);
  const scale = (width - 2 * MARGIN) / clock.length;
  const x = (time) => MARGIN + clock.drawn(time) * scale;
  const axis = svg("svg.axis", {width, height: AXIS});
  const picture = svg("svg", {width, height, role: "group", "aria-label": "Timeline"});
  for (let at = MARGIN; at < width - 70; at += 130) {
    axis.append(svg("text", {x: at + 5, y: 17}, CLOCK.format(clock.real((at - MARGIN) / scale) * 1000)), svg("line.rule", {x1: at, x2: at, y1: 6, y2: 22}));
    picture.append(svg("line.rule", {x1: at, x2: at, y1: 0, y2: height}));
  }
  const waits = spans.filter((span) => span.working > span.start);
  let labelledUpTo = 0;
  for (const pause of clock.pauses) {
    const label = pauseLabel(pause, waits), left = MARGIN + pause.from * scale, wide = (pause.to - pause.from) * scale;
    const half = label.length * 3.4, centre = Math.min(Math.max(left + wide / 2, half), width - half);
    picture.append(svg("rect.paused", {x: left, y: 0, width: wide, height}, svg("title", label)));
    if (centre - half < labelledUpTo) continue;
    axis.append(svg("text.pause-label", {x: centre, y: AXIS - 7, "text-anchor": "middle"}, label));
    labelledUpTo = centre + half + 8;
  }
  let y = 0;
  for (const lane of lanes) {
    if (y) picture.append(svg("line.rule", {x1: 0, x2: width, y1: y + 0.5, y2: y + 0.5}));
    for (const {node, start, end} of lane.spans) {
      const box = {x: x(start), y: y + 5, width: Math.max(x(end) - x(start), 2), height: lane.height - 9, rx: 6};
      picture.append(svg(`rect.span.is-${node.kind}`, box, svg("title", dotted(node.name, session.timeOf(node)))));
    }
    const failuresOnTop = lane.bars.toSorted((a, b) => Boolean(a.node.failed) - Boolean(b.node.failed));
    for (const bar of failuresOnTop) picture.append(timelineBar(session, bar, x, y + lane.top + bar.row * ROW + 1.5));
    y += lane.height;
  }
  return {axis, picture, isShortened: clock.isShortened};
}

function laneName(lane) {
  const name = h(`.is-${lane.kind}`, {title: oneLine(lane.name)}, h("b.clip", lane.name), h(".faint.clip", oneLine(lane.about)));
  name.style.height = `${lane.height}px`;
  return name;
}

function timelineView(session, container) {
  const toolbar = h(".toolbar"), names = h(".lane-names"), pictures = h(".pictures");
  const tracks = h(".tracks", names, pictures);
  const room = () => tracks.clientWidth - names.offsetWidth;
  let zoom = 1, waiting;

  /** What is `anchor` pixels into the visible part stays there. */
  function zoomBy(factor, anchor = room() / 2) {
    const before = zoom, at = tracks.scrollLeft + anchor;
    zoom = Math.min(Math.max(zoom * factor, 1), MOST_ZOOM);
    update();
    tracks.scrollLeft = (at * zoom) / before - anchor;
  }

  function update() {
    const spans = session.steps.map((node) => spanOf(session, node));
    if (!spans.length) return show(container, empty("Nothing has happened yet", "Calls and tools appear here as they run."));
    if (!tracks.isConnected) show(container, h(".timeline", toolbar, tracks));
    const lanes = lanesOf(session, spans), {scrollLeft, scrollTop} = tracks;
    show(names, h(".corner"), lanes.map(laneName));
    const {axis, picture, isShortened} = timelinePictures(session, spans, lanes, Math.floor(room() * zoom));
    redraw(pictures, axis, picture);
    redraw(toolbar, key("call", "Model call"), key("tool", "Tool call"), key("failed", "Failed"), key("turn", "Turn"),
      h("span.faint.grow.whole", isShortened && "Pauses are shortened."),
      h(".buttons", h("button", {name: "out", onclick: () => zoomBy(0.5), disabled: zoom === 1}, "Zoom out"),
        h("button", {name: "in", onclick: () => zoomBy(2), disabled: zoom === MOST_ZOOM}, "Zoom in")));
    tracks.scrollTo(scrollLeft, scrollTop);
  }

  tracks.addEventListener("wheel", (event) => {
    if (!event.ctrlKey) return;
    event.preventDefault();
    zoomBy(2 ** (-event.deltaY / 200), event.clientX - names.getBoundingClientRect().right);
  }, {passive: false});

  /** A long session takes a while to draw, so a live one is drawn less often. */
  function updateSoon() {
    waiting ??= setTimeout(() => released.then(() => { waiting = null; if (container.isConnected) update(); }), 2 * session.nodes.size);
  }

  return {update: () => (tracks.isConnected ? updateSoon() : update()), resize: update};
}
