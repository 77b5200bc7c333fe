// A session's title, figures and tags.

const statusBadge = (status) => status && status !== "ended" && badge(status, {live: "good", idle: "tag"}[status] ?? "bad");
const lossBadge = (about) => about.lost_captures > 0 && badge(`${count(about.lost_captures)} lost`, "bad");
const failuresOf = (about) => about.failed_calls + about.failed_tool_calls;

const drawTitle = drawer(byId("title"), (title, failures, lost, status, loading) => [
  h("h1.clip", {title: oneLine(title)}, title),
  failures > 0 && h("button.plain", {name: "failures", title: "Go to the next failure (f)", onclick: () => goToFailure(1)}, failureBadge(failures)),
  loading && badge(loading),
  lossBadge({lost_captures: lost}),
  statusBadge(status),
]);

const drawAbout = drawer(byId("about"), (text) => text);
const drawCaveats = drawer(byId("caveats"), (texts) => texts.map((text) => h(".faint.clip.gap", {title: text}, text)));

const drawStats = drawer(byId("stats"), (about, besideWholeDollars) => {
  const counted = (number, noun, ...notes) => stat(count(number), dotted(nounFor(number, noun), ...notes));
  const failed = (number) => number && `${count(number)} failed`;
  const cost = h("span", {title: costOf(about)}, costOf(about, Number(besideWholeDollars)));
  return [
    stat(about.model_calls ? cost : "–", dotted("cost", about.unpriced_calls && `leaves out ${plural(about.unpriced_calls, "call")}`)),
    stat(count(about.prompt_tokens), dotted(`${nounFor(about.prompt_tokens, "token")} in`, cachedShare(about))),
    stat(count(about.completion_tokens), `${nounFor(about.completion_tokens, "token")} out`),
    counted(about.turns, "turn"),
    counted(about.model_calls, "model call", failed(about.failed_calls), about.side_calls && `${about.side_calls} side`),
    counted(about.tool_calls, "tool call", failed(about.failed_tool_calls)),
    about.subagents > 0 && counted(about.subagents, "subagent"),
  ];
});

const drawTags = drawer(byId("tags"), (tags) => tags.map((tag) => {
  const remove = {type: "button", "aria-label": `Remove the tag ${tag}`, onclick: () => changeTag({tag, remove: 1})};
  return h("span.badge.tag", tag, h("button.plain", remove, "×"));
}));

function drawHeader({header: about, status, tags, isPartial, shareLoaded}) {
  const git = [about.git.branch, about.git.commit?.slice(0, 8), about.git.dirty && "(dirty)"].filter(Boolean).join(" ");
  const masked = about.masked_values && `${plural(about.masked_values, "value")} masked`;
  const {replay_of: original, forked_at: fork} = about.metadata;
  const replay = original && `a replay of ${asText(original)}${fork ? `, live from call ${asText(fork)}` : ""}`;
  document.title = `${oneLine(about.title, 60) || about.id} · relay`;
  byId("header").hidden = false;
  drawTitle(about.title || about.id, failuresOf(about), about.lost_captures, status, isPartial && `loading, ${Math.floor(100 * shareLoaded)}%`);
  drawAbout(dotted(`${about.agent} ${about.version}`.trim(), about.model, MOMENT.format(Date.parse(about.started_at)), about.project, git, about.id, masked, replay));
  drawStats(about, Boolean(sidebar.hasWholeDollars));
  drawTags(tags || []);
  drawCaveats(caveats(about));
}

function clearHeader() {
  document.title = "relay";
  byId("header").hidden = true;
  show(byId("tag-fault"));
  for (const draw of [drawTitle, drawAbout, drawStats, drawTags, drawCaveats]) draw.clear();
}

function changeTag(change) {
  const id = app.session.id, input = byId("tagging").elements.tag;
  if (!change.remove) input.value = "";
  enqueue(async () => {
    try {
      await ask("tag", {id, ...change}, "POST");
    } catch (error) {
      if (!change.remove) input.value = change.tag;
      return show(byId("tag-fault"), error.message);
    }
    await filters.offerChoices();
    await poll();
  });
}

byId("tagging").hidden = Boolean(EMBEDDED);
byId("tagging").addEventListener("input", () => show(byId("tag-fault")));
byId("tagging").addEventListener("submit", (event) => {
  const tag = event.target.elements.tag.value.trim();
  event.preventDefault();
  if (tag) changeTag({tag});
});
