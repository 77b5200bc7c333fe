"""The page while the store and the server change beneath it."""

from functools import partial
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect

from support.rig import Rig, hermes_hook
from support.working import Working

pytestmark = pytest.mark.interop


def start_a_tool(gateway):
    gateway.hook(hermes_hook("pre_llm_call", user_message="Hi"))
    gateway.hook(
        hermes_hook("pre_tool_call", tool_name="terminal", tool_input={"command": "sleep 9"}, tool_call_id="t")
    )


def lists_second_calls(sessions, response):
    return "/api/sessions" in response.url and response.text().count('"model_calls":2') >= sessions


def test_a_click_outlasts_an_update_of_the_list(world, provider, page, url):
    # The page gives up on a press after 5 s, and on a busy machine this one may last longer.
    page.add_init_script("{ const set = setTimeout; setTimeout = (action, ms) => ms === 5000 || set(action, ms); }")
    with world.gateway(provider.url) as gateway:
        gateway.chat("First", "a")
        gateway.chat("Second", "b")
        page.goto(url)
        for updated, (session, title) in enumerate([("a", "First"), ("b", "Second")], 1):
            page.locator(f"[data-session={session}] .title").hover()
            page.mouse.down()
            gateway.chat("More", session)
            with page.expect_response(partial(lists_second_calls, updated)):
                pass
            page.mouse.up()
            expect(page.locator("h1")).to_have_text(title)


def test_a_running_tool_and_then_a_killed_recorder(world, provider, page, url):
    gateway = world.gateway(provider.url).__enter__()
    start_a_tool(gateway)
    page.goto(f"{url}#/s")
    page.get_by_text("sleep 9").click()
    expect(page.locator("[data-part='tool result']")).to_have_text("No result yet.")
    page.locator("#search").fill("sleep")
    expect(page.locator("#title .badge")).to_have_text("live")
    gateway.process.kill()
    expect(page.locator("#title .badge")).to_have_text("interrupted")
    expect(page.locator("[data-part='tool result']")).to_have_text("No result was seen.")
    expect(page.get_by_text("running")).to_have_count(0)


def test_a_removed_session_goes_and_a_restart_is_named(world, page, url, serve):
    with Rig() as rig:
        for name in "ab":
            Working(rig, name).prompt(f"Session {name}").answer()
    page.goto(f"{url}#/a")
    expect(page.locator("h1")).to_have_text("Session a")
    world.run("rm", "a", "--yes")
    expect(page.get_by_text("That session is not here")).to_be_visible()
    expect(page.get_by_text("Session a")).to_have_count(0)
    world.stop_processes()
    expect(page.locator("#notice")).to_contain_text("relay ui does not answer")
    serve("--port", urlsplit(url).port)
    page.locator(".entry").click()
    expect(page.locator("#notice")).to_contain_text("relay ui was started again")
    expect(page.get_by_text("is not here")).to_have_count(0)
