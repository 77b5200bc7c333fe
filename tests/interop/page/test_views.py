"""Each view of the page, in real Chromium."""

import re
import time
import urllib.error
import urllib.request

import pytest
from playwright.sync_api import expect

from relay.model.raw import RawHook, loss_of
from support.logs import CLAUDE, lay_out
from support.playback import rows_of
from support.rig import Rig, assistant, completion, hermes_hook, output_text, response, result, user
from support.working import Working, schema

pytestmark = pytest.mark.interop
DAY = 86400
HOSTILE = "</script><img src=x onerror=window.pwned=1><script>window.pwned=1</script><!--"


def test_open_search_expand_diff_and_keys(page, url):
    with Rig() as rig:
        rig.play(rows_of("claude-subagents"), "both")
        rig.play(rows_of("hermes-compression-rotate"), "both")
    page.goto(f"{url}#/last")
    expect(page.locator("h1")).to_have_text("Print 14 batches of rows.")
    expect(page.get_by_text("cache miss", exact=True)).to_have_count(1)
    page.keyboard.press("3")
    page.locator("a.miss").click()
    expect(page.locator(".finding")).to_contain_text("the history was compacted")
    expect(page.locator(".part.removed").first).to_be_visible()
    page.keyboard.press("]")
    expect(page.locator("#view")).to_contain_text("Against call 11")
    expect(page.locator(".part.added .kind")).to_have_text(["+ assistant", "+ tool result"])
    page.get_by_role("button", name="Whole").click()
    expect(page.locator(".part .kind", has_text="tool schema")).to_have_count(17)
    page.get_by_role("button", name="As sent").click()
    expect(page.locator("#view pre")).to_contain_text('"target"')
    page.keyboard.press("5")
    expect(page.get_by_text("never called").first).to_be_visible()
    page.keyboard.press("/")
    page.keyboard.type("wc notes")
    page.locator(".hit").click()
    expect(page.locator(".target")).to_contain_text("3 notes.txt")
    page.reload()  # the address alone leads back to it
    expect(page.locator(".target pre").last).to_have_text("3 notes.txt")
    expect(page.get_by_text("Planning step 1.")).to_have_count(0)
    page.get_by_text("Reasoning").first.click()
    expect(page.get_by_text("Planning step 1.")).to_be_visible()
    page.keyboard.press("2")
    expect(page.locator(".lane-names b")).to_have_text(["claude-code", "beta", "alpha"])
    page.keyboard.press("/")
    page.keyboard.press("Escape")
    expect(page.locator(".hit")).to_have_count(0)
    page.keyboard.press("k")
    expect(page.locator("h1")).to_have_text("Print 14 batches of rows.")
    page.keyboard.press("t")
    expect(page.locator("body")).to_have_css("background-color", "rgb(20, 22, 26)")


def test_a_decision_shows_as_text(page, url, world):
    world.user_config(f"[[policy.deny]]\ntool = 'terminal'\nreason = '{HOSTILE}'")
    with world.gateway() as gateway:
        gateway.request(
            "POST", "/hooks/hermes", {"hook_event_name": "pre_tool_call", "session_id": "s", "tool_name": "terminal"}
        )
    page.goto(f"{url}#/s")
    expect(page.locator(".card.decision")).to_have_text(f"denied by relay terminal: {HOSTILE}")


def test_losses_masked_values_and_sources_show(page, url):
    cited = output_text("It is so.", annotations=[{"type": "url_citation", "url": "https://a.test", "title": "Alpha"}])
    with Rig() as rig:
        rig.call([user("DB_PASSWORD=Xk29fjq0Lm3zzA")], response([cited]), "responses", session="s")
        rig.recorder.queue.submit(loss_of(RawHook(rig.tick(), "hermes", [], {"session_id": "s"}, 0), "no room", 2))
    page.goto(f"{url}#/s")
    expect(page.get_by_text("2 lost", exact=True)).to_have_count(2)
    expect(page.locator(".card.loss")).to_contain_text("2 hooks lost: no room")
    expect(page.locator("#header")).to_contain_text("1 value masked")
    page.get_by_text("1 source").click()
    expect(page.get_by_text("Alpha")).to_be_visible()


def test_an_empty_store_then_a_live_session(world, provider, page, url):
    page.goto(url)
    expect(page.get_by_text("Nothing has been recorded yet")).to_be_visible()
    with world.gateway(provider.url) as gateway:
        gateway.hook(hermes_hook("pre_llm_call", user_message="Hi"))
        page.locator(".entry").click()
        expect(page.locator("#header .badge")).to_have_text("live")
        gateway.chat("Hi", "s")
        expect(page.locator(".call")).to_contain_text("You said: Hi")
    expect(page.locator("#header .badge")).to_have_count(0)
    page.goto(f"{url}#/nowhere")
    expect(page.get_by_text("That session is not here")).to_be_visible()


@pytest.mark.parametrize("exported", [False, True])
def test_hostile_text_stays_text(world, page, url, exported):
    asked = {
        "content": HOSTILE,
        "reasoning": HOSTILE,
        "tool_calls": [{"id": "c", "function": {"name": HOSTILE, "arguments": {HOSTILE: {"onclick": HOSTILE}}}}],
    }
    with Rig() as rig:
        request = {"model": HOSTILE, "tools": [{"name": HOSTILE}], "messages": [user(HOSTILE)]}
        rig.call(request, completion(asked), session=HOSTILE)
        rig.call(
            request | {"messages": [user(HOSTILE), assistant(None, "c"), result("c", HOSTILE)]},
            HOSTILE.encode(),
            session=HOSTILE,
            status=500,
        )
    fetched = []
    page.on("request", lambda request: fetched.append(request.url))
    if exported:
        world.run("export", "last", "--format", "html", "--output", "shared.html")
        url = (world.project / "shared.html").as_uri()
    page.goto(url if exported else f"{url}#/last")
    expect(page.locator("h1")).to_have_text(HOSTILE)
    for key, title in zip(
        "24531", ("Timeline", "Requests", "Explain", "Context and cost", "Conversation"), strict=True
    ):
        page.keyboard.press(key)
        expect(page.locator("#tabs [aria-current=true]")).to_have_text(title)
        page.keyboard.press("e")
        expect(page.locator("#view")).to_contain_text("Context size" if key == "3" else HOSTILE)
        assert page.locator("img, script").count() == 2
    if not exported:
        page.locator("#search").fill("<img src=x")
        expect(page.locator(".hit mark").first).to_have_text("<img")
    assert page.evaluate("window.pwned") is None
    assert {each.partition("?")[0] for each in fetched if "/api/" not in each} == {url.partition("?")[0]}


def test_a_session_of_2000_calls(page, url):
    with Rig() as rig:
        for number in range(2000):
            history = [user("Go"), assistant(None, f"c{number - 1}"), result(f"c{number - 1}", f"row {number}")]
            rig.call(history if number else history[:1], completion(assistant(None, f"c{number}")), session="long")
    page.goto(f"{url}#/long")
    expect(page.locator(".call")).to_have_count(2000)
    expect(page.locator(".inside")).to_have_count(0)  # folded content is not built
    page.keyboard.press("End")
    expect(page.locator(".call").last).to_be_in_viewport()
    page.keyboard.press("3")
    expect(page.locator("svg path")).to_have_count(5)


def test_the_token_and_the_policy(url):
    def status(address, **headers):
        try:
            with urllib.request.urlopen(urllib.request.Request(address, headers=headers)) as response:
                return response.headers["Content-Security-Policy"]
        except urllib.error.HTTPError as error:
            return error.code

    origin = url.partition("/?")[0]
    assert origin.startswith("http://127.0.0.1:")
    assert [status(origin), status(f"{origin}/api/sessions?limit=1&token=wrong")] == [401, 401]
    assert [status(url, Host="evil.example"), status(url, Origin="https://evil.example")] == [403, 403]
    assert status(url).startswith("default-src 'none'")
    assert "unsafe" not in status(url)


def test_an_empty_store_offers_the_past_and_shows_it_once_imported(world, page, url):
    lay_out(world.home, CLAUDE)
    page.goto(url)
    expect(page.get_by_text("lacks 1 session").first).to_be_visible()
    world.run("import")
    page.locator(".entry").click()
    expect(page.locator("h1")).to_have_text("Read the notes.")
    expect(page.get_by_text("titles, suggestions, other side calls")).to_be_visible()
    expect(page.get_by_text("store lacks")).to_have_count(0)


def test_the_overview_sums_the_period_and_leads_to_its_evidence(world, page, url):
    with Rig(at=time.time_ns() // 1000 - 20 * DAY * 10**6) as rig:
        Working(rig, "old", "/srv/attic").prompt("Long ago").answer()
        rig.tick(18 * DAY)
        agent = Working(rig, "dear", model="claude-opus-4-1").prompt("Read it all").run("cat dump", "x" * 300_000)
        for step in range(5):
            agent.run(f"echo {step}")
        rig.tick(DAY)
        Working(rig, "cheap", "/srv/blog", tools=[schema("mcp__idle__find")]).prompt("Say hi").answer()
    page.goto(url)
    week = sum(row["cost_usd"] for row in world.json("sessions") if row["id"] != "old")
    expect(page.locator("#view .stats b").first).to_have_text(f"${week:.2f}")
    expect(page.locator(".pair td:first-child")).to_have_text(["shop", "blog", "claude-opus-4-1", "claude-sonnet-4-5"])
    expect(page.locator(".dearest a")).to_contain_text(["Read it all", "Say hi"])
    expect(page.locator(".saving .grow > b")).to_contain_text(["Large results of Bash", "The MCP server idle"])
    page.locator(".evidence").first.click()
    expect(page.locator(".target summary")).to_contain_text("cat dump")
    page.keyboard.press("o")
    page.get_by_role("button", name="30 days").click()
    page.get_by_role("button", name="attic").click()
    expect(page.locator(".entry .title")).to_have_text(["Long ago"])
    expect(page.locator(".dearest a")).to_contain_text(["Long ago"])


def test_the_list_is_grouped_filtered_sorted_and_tagged(world, page, url):
    with Rig() as rig:
        Working(rig, "dear", model="claude-opus-4-1").prompt("One").run("cat a", "x" * 300_000).answer()
        rig.tick(2 * DAY)
        Working(rig, "failing", "/srv/blog").prompt("Two").run("ls", "No", fails=True).answer()
        rig.call([user("Three")], "Hi", session="program")
    page.goto(f"{url}#/dear")
    titles = page.locator(".entry .title")
    expect(page.locator(".day")).to_have_text(["Fri, Dec 25, 2026", "Wed, Dec 23, 2026"])
    expect(page.locator(".entry").nth(1)).to_have_text(re.compile(r"Two\$0\.\d\dblog · claude-code.*1 failed"))
    expect(page.locator("#stats span.faint")).to_contain_text(
        [re.compile("^turn$"), "model calls", re.compile("^tool call$")]
    )
    page.get_by_label("Add a tag").fill("a,b")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("is no tag")
    page.get_by_label("Add a tag").fill("Keep")
    page.keyboard.press("Enter")
    expect(page.locator(".entry .tag")).to_have_text(["keep"])
    assert [row["id"] for row in world.json("sessions", "--tag", "keep")] == ["dear"]
    page.get_by_text("Filter and sort").click()
    choices = [("tag", "keep", ["One"]), ("project", "blog", ["Two"]), ("agent", "program", ["Three"])]
    choices += [("failed", "With failures", ["Two"]), ("sort", "Costliest first", ["One", "Two", "Three"])]
    for name, label, wanted in choices:
        page.locator(f"#filters [name={name}]").select_option(label=label)
        expect(titles).to_have_text(wanted)
        page.get_by_role("button", name="Clear").click()
    page.locator("[name=until]").fill("2026-12-23")
    expect(titles).to_have_text(["One"])
    page.get_by_label("Remove the tag keep").click()
    expect(page.locator(".tag")).to_have_count(0)


def test_failures_show_everywhere_and_a_key_goes_round_them(page, url):
    with Rig() as rig:
        agent = Working(rig).prompt("Go").run("first", "No", fails=True)
        agent.delegate("Look around", lambda child: child.run("second", "No more", fails=True)).answer()
    page.goto(f"{url}#/s")
    expect(page.locator("#title .badge")).to_have_text("2 failed")
    expect(page.locator(".subagent:not([open]) > summary")).to_contain_text("Look around1 failed")
    for key, command in (("f", "first"), ("f", "second"), ("f", "first"), ("F", "second")):
        page.keyboard.press(key)
        expect(page.locator(".target summary code")).to_have_text(command)
    page.locator(".found", has_text="Bash (first) failed once").click()
    expect(page.locator(".target summary code")).to_have_text("first")
    for kind in ("subagent", "tool", "call"):
        page.locator(f".{kind} > .own .address").first.click()
        page.reload()
        expect(page.locator(f".{kind}.target")).to_be_visible()


def test_markdown_code_and_edits(page, url):
    text = "## Done\n**Two** `things`, ~5 or ~6:\n\n- [one](https://a.test)\n\n"
    text += "```python\nreturn 1\n```\n\n| a |\n|---|\n| b |"
    patch = "*** Begin Patch\n*** Update File: b.py\n@@\n same\n-old\n+new\n*** End Patch"
    with Rig() as rig:
        agent = Working(rig).prompt("Go").use("Edit", {"file_path": "a.py", "old_string": "a\nb", "new_string": "a\nc"})
        agent.use("apply_patch", {"input": patch}).answer(text)
    page.goto(f"{url}#/s")
    expect(page.locator(".prose :is(h4, strong, code, li a, [data-scope=keyword], td)")).to_have_text(
        ["Done", "Two", "things", "one", "return", "b"]
    )
    expect(page.locator(".prose p").last).to_have_text("Two things, ~5 or ~6:")
    page.keyboard.press("e")
    expect(page.locator(".line.removed")).to_have_text(["b", "old"])
    expect(page.locator(".line.added")).to_have_text(["c", "new"])
    expect(page.locator(".files pre")).to_have_text("a.py b.py")
    page.keyboard.press("m")
    expect(page.locator(".prose").last).to_have_text(text)


def test_what_markdown_would_spoil_or_be_slow_over_stays_as_written(page, url):
    typed = "Delete *.pyc,*.pyo; compute 2*3*4"
    texts = ["See pkg/__init__.py", "|a" * 500 + "\n" + "|-" * 500 + "\n" + "a\n" * 2000, "**a*_" * 3900]
    with Rig() as rig:
        agent = Working(rig).prompt(typed)
        for text in texts:
            agent.run("ls", saying=text)
    page.goto(f"{url}#/s")
    expect(page.locator(".prose")).to_have_text([typed, *texts])


def test_hostile_text_in_markdown_code_diffs_and_the_overview(world, page, url):
    links = "[a](javascript:window.pwned=1) ![b](https://a.test/b.png) <https://a.test/c> [d](data:text/html,x)"
    text = f"{links}\n\n```html\n{HOSTILE}\n```\n\n```constructor\nx\n```\n\n| {HOSTILE} |\n|---|\n\n{HOSTILE}"
    fetched = []
    page.on("request", lambda request: fetched.append(request.url))
    with Rig() as rig:
        agent = Working(rig, folder=f"/srv/{HOSTILE}", model=HOSTILE, tools=[f"mcp__{HOSTILE}__a"]).prompt(HOSTILE)
        agent.use("Edit", {"file_path": f"{HOSTILE}.html", "old_string": HOSTILE, "new_string": f"{HOSTILE}!"})
        for _ in range(3):
            agent.system += HOSTILE
            agent.run(HOSTILE, HOSTILE, fails=True, saying=">" * 9000)
        agent.delegate(HOSTILE, lambda _: None).answer(text)
    world.run("tag", "s", HOSTILE[9:43])
    for address, selector in (("s", ".line.added"), ("s/request/3", "ins"), ("s/explain", ".found"), ("", ".evidence")):
        page.goto(f"{url}#/{address}")
        if address == "s":
            expect(page.locator(".prose a")).to_have_text(["[image: b]", "https://a.test/c"])
            expect(page.locator(".prose pre").first).to_have_text(HOSTILE)
            page.keyboard.press("e")
        expect(page.locator(selector).first).to_contain_text("<img src=x onerror=window.pwned=1>")
        assert page.locator("img, script").count() == 2
    assert page.evaluate("window.pwned") is None
    assert {each.startswith(url.partition("?")[0]) for each in fetched} == {True}


@pytest.mark.parametrize("exported", [False, True])
def test_a_request_shows_its_edits_its_moves_and_one_card_for_a_cause(world, page, url, exported):
    middle = " ".join(f"Rule {number} holds 🎉." for number in range(2400))
    with Rig() as rig:
        agent = Working(rig, tools=["A", "B", "Bash"]).prompt("Go")
        for word in ("one", "two", "three", "four"):
            agent.system = f"First {word}. {middle} Last {word}."
            agent.run(f"echo {word}")
        agent.tools.insert(0, agent.tools.pop())
        agent.call(status=529)
        agent.answer()
    if exported:
        world.run("export", "s", "--output", "shared.html")
        url = (world.project / "shared.html").as_uri()
    page.goto(f"{url}#/s/request/3")
    expect(page.locator("del")).to_have_text(["two", "two"])
    expect(page.locator("ins")).to_have_text(["three", "three"])
    page.locator(".skipped").click()
    assert page.locator(".changed pre").text_content() == f"First twothree. {middle} Last twothree."
    page.goto(f"{url}#/s/request/6")
    expect(page.locator("#view")).to_contain_text("Against call 4. It follows 1 failed attempt")
    expect(page.locator(".part .kind")).to_have_text(["↕ tool schema", "+ assistant", "+ tool result"])
    expect(page.locator(".part .tool-name")).to_have_text(["Bash", "Bash"])
    page.keyboard.press("5")
    expect(page.locator(".finding b")).to_have_text(["3 misses of one cause", "Call 6 missed the cache"])


def test_two_sessions_side_by_side(page, url):
    with Rig() as rig:
        Working(rig, "a").prompt("Go").run("ls", "one two three").answer("Fine.")
        Working(rig, "b", "/srv/copy").prompt("Go").run("ls", "one four three").run(HOSTILE).answer(HOSTILE)
    page.goto(f"{url}#/b/compare")
    page.get_by_label("Compare with").select_option("a")
    expect(page.locator("#view h2")).to_have_text("They first differ at turn 1, call 1, Bash")
    expect(page.locator(".changed").first.locator("del, ins")).to_have_text(["two", "four"])
    expect(page.locator(".added .cell:last-child").last).to_contain_text(HOSTILE)
    expect(page.locator(".compared tr", has_text="Tool calls")).to_have_text("Tool calls12")
    page.locator(".changed .number").first.click()
    expect(page.locator(".target")).to_contain_text("one two three")


def test_waits_and_long_gaps_are_shortened_and_labelled(page, url):
    with Rig() as rig:
        agent = Working(rig).prompt("Go")
        tool = agent.start("Bash", {"command": "rm a"})
        agent.hook("PermissionRequest", tool_name="Bash", tool_input=tool["tool_input"])
        rig.tick(7201)
        agent.finish(tool, "ok", seconds=5).start("Bash", {"command": "sleep 99"})
        rig.tick(3 * 3600)
        agent.prompt("Never mind").answer()
    page.goto(f"{url}#/s")
    expect(page.locator(".tool .time")).to_have_text(["5.0 s · waited 2 h for a person", "its end was not seen"])
    expect(page.locator(".pause")).to_have_text("3 h later")
    page.keyboard.press("2")
    expect(page.locator(".pause-label")).to_have_text(["2 h waiting for a person", "3 h idle"])
    assert page.locator("svg a .fill").first.bounding_box()["width"] > 50


def test_nothing_is_out_of_sight_at_800_pixels(page, url):
    names = [f"mcp__the_companys_issue_tracker__{name}" for name in ("search_issues", "search_projects")]
    with Rig() as rig:
        Working(rig, tools=names).prompt("Go").use(names[0], {"query": "x"}).use(names[1], {"query": "x"}).answer()
    page.set_viewport_size({"width": 800, "height": 900})
    overflowing = "all => all.filter(each => each.scrollWidth > each.clientWidth).map(each => each.outerHTML)"
    for view, last in (("conversation", ".tool-name"), ("timeline", "svg a"), ("chart", ".plot"), ("explain", "td")):
        page.goto(f"{url}#/s/{view}")
        expect(page.locator(last).last).to_be_visible()
        assert page.locator("body, #tabs, #view, .tracks, .tool-name, td").evaluate_all(overflowing) == []
        for tab in page.locator("#tabs a").all():
            expect(tab).to_be_in_viewport(ratio=1)
