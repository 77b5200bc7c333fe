// Where the data comes from: the server, or the exported file itself.

const EMBEDDED = JSON.parse(byId("embedded").textContent);

/** The server's no, or its silence. */
class Refusal extends Error {
  constructor(message, status) {
    super(message);
    this.isGone = status === 404;
  }
}

/** A redraw between a button's press and its release would lose the click, so answers wait for the release. */
let released = Promise.resolve();
addEventListener("pointerdown", (event) => {
  if (event.button || event.target.closest("select, input")) return;  // their menus swallow the release
  released = new Promise((resolve) => {
    for (const name of ["pointerup", "pointercancel"]) addEventListener(name, () => setTimeout(resolve), {once: true});
    setTimeout(resolve, 5000);
  });
});

async function ask(route, query = {}, method = "GET") {
  const headers = {"x-nemo-relay-token": new URLSearchParams(location.search).get("token")};
  let response, text;
  try {
    response = await fetch(`/api/${route}?${new URLSearchParams(query)}`, {method, headers});
    text = await response.text();
  } catch {
    throw new Refusal("relay ui does not answer. Start it again, and open the address that it prints.");
  }
  await released;
  if (response.status === 401) throw new Refusal("relay ui was started again, with a new token. Open the address that it printed.");
  if (!response.ok) throw new Refusal(text, response.status);
  return JSON.parse(text);
}

/** An export gives places as runs, and a text that is much like an earlier one as pieces of that. */
function embeddedRequest(call) {
  const request = EMBEDDED.requests[call - 1], parts = [];
  const placesOf = (runs) => runs.flatMap(([first, length]) => Array.from({length}, (_, step) => first + step));
  const stretches = request.stretches.map(([change, runs]) => [change, placesOf(runs)]);
  for (const place of stretches.flatMap(([, places]) => places)) {
    const part = EMBEDDED.parts[place];
    const base = part.pieces && [...EMBEDDED.parts[part.base].text];  // its ranges count code points
    const textOf = (piece) => (typeof piece === "string" ? piece : base.slice(...piece).join(""));
    parts[place] = base ? {...part, text: part.pieces.map(textOf).join("")} : part;
  }
  return {...request, stretches, parts};
}

const source = EMBEDDED ? {
  window: async () => EMBEDDED.session,
  changes: async () => ({...EMBEDDED.session, nodes: []}),
  explain: async () => EMBEDDED.explain,
  request: async (id, call) => embeddedRequest(call),
} : {
  window: (id, around) => ask("session", {id, around}),
  spans: (id, start, stop) => ask("spans", {id, start, stop}),
  changes: (id, after) => ask("session", {id, after}),
  explain: (id) => ask("explain", {id}),
  request: (id, call) => ask("request", {id, call}),
  sent: (id, call) => ask("sent", {id, call}),
};
