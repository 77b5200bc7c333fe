// The timeline: a lane for the agent, one for each subagent, and one for side calls.

const ROW = 22, AXIS = 30, LANE_PADDING = 9, IDLE_SECONDS = 2;

/** Maps real time to drawn time, in which long pauses with nothing running are short. */
function squeezedClock(nodes, endOf) {
  const stretches = [];
  for (const node of [...nodes].sort((a, b) => a.start - b.start)) {
    const last = stretches.at(-1);
    if (last && node.start - last.end <= IDLE_SECONDS) last.end = Math.max(last.end, endOf(node));
    else stretches.push({start: node.start, end: endOf(node)});
  }
  const busy = stretches.reduce((sum, each) => sum + each.end - each.start, 0.001);
  const gap = busy * Math.min(0.03, 0.3 / stretches.length);
  let length = 0;
  for (const each of stretches) { each.offset = length; length += each.end - each.start + gap; }
  const drawn = (time) => {
    const within = stretches.findLast((each) => each.start <= time) || stretches[0];
    return within.offset + Math.min(time, within.end) - within.start;
  };
  const real = (at) => {
    const within = stretches.findLast((each) => each.offset <= at);
    return Math.min(within.start + at - within.offset, within.end);
  };
  return {stretches, drawn, real, length: Math.max(length - gap, 0.001)};
}

function lanesOf(session, endOf) {
  const lanes = new Map([["", {name: session.header.agent, about: session.header.model, kind: "root", spans: [], bars: []}]]);
  for (const node of session.nodes.values()) {
    const speaker = session.speakerOf(node);
    const id = !speaker ? "" : speaker.kind === "side" ? " side" : speaker.subagent_id;
    if (!lanes.has(id)) {
      const isSide = speaker.kind === "side";
      lanes.set(id, {name: isSide ? "Side calls" : "Subagent", about: isSide ? "" : speaker.prompt || speaker.name, kind: speaker.kind, spans: [], bars: []});
    }
    if (node.kind === "call" || node.kind === "tool") lanes.get(id).bars.push({node});
    else if (node.kind === "turn" || node === speaker) lanes.get(id).spans.push(node);
  }
  for (const lane of lanes.values()) {
    const freeAt = [];
    for (const bar of lane.bars.sort((a, b) => a.node.start - b.node.start)) {
      bar.row = freeAt.findIndex((time) => time <= bar.node.start + 0.005);
      if (bar.row < 0) bar.row = freeAt.length;
      freeAt[bar.row] = endOf(bar.node);
    }
    lane.height = Math.max(56, freeAt.length * ROW + 2 * LANE_PADDING);
    lane.top = (lane.height - freeAt.length * ROW) / 2;
  }
  return [...lanes.values()].sort((a, b) => (a.kind === "side") - (b.kind === "side"));
}

function timelineView(session, container) {
  let zoom = 1;

  function bar(node, left, right, y) {
    const name = node.kind === "call" ? `Call ${node.call}` : node.name;
    const width = Math.max(right - left - 1, 2);
    const about = dotted(name, node.kind === "call" ? usageOf(node) : duration(node.seconds), oneLine(node.error, 120));
    return svg("a", {href: linkTo(session.id, "conversation", node.id), "aria-label": about}, svg("title", about),
      svg(`rect.fill.is-${node.error ? "failed" : node.kind}`, {x: left, y, width, height: ROW - 2, rx: Math.min(4, width / 2)}),
      width > name.length * 7 + 10 && svg("text.on-bar", {x: left + 6, y: y + 14}, name));
  }

  function update() {
    const nodes = [...session.nodes.values()];
    if (!nodes.length) return show(container, empty("Nothing has happened yet", "Calls and tools appear here as they run."));
    const latest = Date.parse(session.header.updated_at) / 1000;
    const endOf = (node) => (node.seconds === undefined ? Math.max(latest, node.start) : node.start + node.seconds);
    const clock = squeezedClock(nodes, endOf), lanes = lanesOf(session, endOf);
    const width = Math.max(300, container.clientWidth - 260) * zoom;
    const height = lanes.reduce((sum, lane) => sum + lane.height, AXIS);
    const x = (time) => 10 + (clock.drawn(time) / clock.length) * (width - 20);
    const picture = svg("svg", {width, height, role: "group", "aria-label": "Timeline"});
    for (let at = 10; at < width - 70; at += 130) {
      const time = clock.real(((at - 10) / (width - 20)) * clock.length);
      picture.append(svg("line.rule", {x1: at, x2: at, y1: 8, y2: height}), svg("text", {x: at + 5, y: 20}, CLOCK.format(time * 1000)));
    }
    let y = AXIS;
    for (const lane of lanes) {
      picture.append(svg("line.rule", {x1: 0, x2: width, y1: y + 0.5, y2: y + 0.5}));
      for (const node of lane.spans) {
        const box = {x: x(node.start), y: y + 5, width: Math.max(x(endOf(node)) - x(node.start), 2), height: lane.height - 9, rx: 6};
        picture.append(svg(`rect.span.is-${node.kind}`, box, svg("title", dotted(node.name, duration(node.seconds)))));
      }
      for (const {node, row} of lane.bars) picture.append(bar(node, x(node.start), x(endOf(node)), y + lane.top + row * ROW + 1.5));
      y += lane.height;
    }
    const names = lanes.map((lane) => {
      const name = h(`.is-${lane.kind}`, h("b", lane.name), h(".faint.clip", {title: oneLine(lane.about)}, oneLine(lane.about)));
      name.style.height = `${lane.height}px`;
      return name;
    });
    const zoomBy = (factor) => () => { zoom *= factor; update(); container.querySelector(factor > 1 ? ".in" : ".out").focus(); };
    const before = container.querySelector(".tracks");
    const scrolled = before ? before.scrollLeft / before.scrollWidth : 0;
    show(container,
      h(".toolbar", key("call", "Model call"), key("tool", "Tool call"), key("failed", "Failed"), key("turn", "Turn"),
        h("span.faint.grow", clock.stretches.length > 1 && "Idle time is shortened."),
        h("button.out", {onclick: zoomBy(0.5), disabled: zoom === 1}, "Zoom out"),
        h("button.in", {onclick: zoomBy(2), disabled: zoom >= 256}, "Zoom in")),
      h(".lanes", h(".lane-names", names), h(".tracks", picture)));
    container.querySelector(".tracks").scrollLeft = scrolled * width;
  }

  update();
  return {update, resize: update};
}
