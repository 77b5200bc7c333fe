// The keyboard, and the theme.

/** A cookie holds for every port that relay ui may get. A file has none, but it has local storage. */
const storedTheme = EMBEDDED ? {
  get: () => localStorage.getItem("relay-theme"),
  set: (theme) => localStorage.setItem("relay-theme", theme),
} : {
  get: () => /\brelay-theme=(light|dark)/.exec(document.cookie)?.[1],
  set: (theme) => { document.cookie = `relay-theme=${theme}; max-age=31536000; samesite=strict`; },
};

function ifAllowed(useStorage) {
  try { return useStorage(); } catch { return undefined; }
}

function toggleTheme() {
  const root = document.documentElement;
  const isDark = root.dataset.theme ? root.dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  root.dataset.theme = isDark ? "light" : "dark";
  ifAllowed(() => storedTheme.set(root.dataset.theme));
}

function toggleFolds() {
  const folds = [...byId("view").querySelectorAll("details:not(.inside details)")];
  const isOpen = folds.some((each) => !each.open);
  for (const each of folds) each.open = isOpen;
}

function toggleMarkdown() {
  reading.isPlain = !reading.isPlain;
  for (const {screens} of app.recent.values()) if (screens.has("conversation")) screens.get("conversation").version = -1;
  enqueue(freshen);
}

/** For what needs every step of the session. */
function whenLoaded(action) {
  if (!app.session?.isPartial) return action();
  enqueue(async () => {
    await app.session?.loadAll();
    await freshen();
    action();
  });
}

function goToFailure(direction) {
  whenLoaded(() => {
    const failure = app.session?.failureFrom(address().target, direction);
    if (failure) go(linkTo(app.session.id, "conversation", failure.id));
  });
}

const KEYS = {
  "/": () => { byId("search").focus(); byId("search").select(); },
  "?": () => byId("help").showModal(),
  "o": () => EMBEDDED || go("#/"),
  "j": () => sidebar.step(1),
  "k": () => sidebar.step(-1),
  "f": () => goToFailure(1),
  "F": () => goToFailure(-1),
  "]": () => app.screen?.view.step?.(1),
  "[": () => app.screen?.view.step?.(-1),
  "e": () => whenLoaded(toggleFolds),
  "m": toggleMarkdown,
  "t": toggleTheme,
  "End": () => whenLoaded(() => scrollToEnd(byId("view"))),
  "Home": () => whenLoaded(() => scrollUntilStill(byId("view"), () => { byId("view").scrollTop = 0; })),
  ...Object.fromEntries([1, 2, 3, 4, 5, 6].map((digit) => [digit, () => byId("tabs").children[digit - 1]?.click()])),
};

/** Enter waits for the answer to what was typed. */
function onSearchKey(event) {
  if (event.key === "Escape") event.target.value = "";
  else if (event.key !== "Enter") return;
  event.target.blur();
  enqueue(async () => {
    await sidebar.refresh();
    if (sidebar.found.text) sidebar.entries()[0]?.click();
  });
}

addEventListener("keydown", (event) => {
  const isComposing = event.isComposing || event.keyCode === 229;  // Safari ends the composition before its Enter
  if (isComposing || event.defaultPrevented || byId("help").open || event.ctrlKey || event.metaKey || event.altKey) return;
  if (event.target === byId("search")) onSearchKey(event);
  else if (event.target.closest("input, select")) {
    if (event.key === "Escape") event.target.blur();
  } else if (Object.hasOwn(KEYS, event.key)) {
    event.preventDefault();
    KEYS[event.key]();
  }
});

byId("search").addEventListener("input", () => {
  clearTimeout(sidebar.typing);
  sidebar.typing = setTimeout(() => enqueue(() => sidebar.refresh()), 120);
});
byId("theme").addEventListener("click", toggleTheme);
byId("keys").addEventListener("click", KEYS["?"]);
byId("help").addEventListener("click", () => byId("help").close());
document.documentElement.dataset.theme = ifAllowed(storedTheme.get) || "";
