"""A long session, which is loaded from one step outward."""

import pytest
from playwright.sync_api import expect

from support.rig import Rig, assistant, completion, only_trace, result, user
from support.world import eventually

pytestmark = pytest.mark.interop
CALLS = 420
FRAMES = "async () => { for (let frame = 0; frame < 20; frame++) await new Promise(requestAnimationFrame); }"
SHOWN = ".column :is(.own, .pause, [data-part])"


def record(*, is_one_turn):
    """Returns the model calls. Call 3 fails, and the turns are an hour apart."""
    with Rig() as rig:
        history = [user("Go")]
        for number in range(1, CALLS + 1):
            if number == 3:
                rig.call(history, {"error": {"message": "Overloaded"}}, session="s", status=500)
                continue
            tools = [f"c{number}"] if is_one_turn and number < CALLS else []
            rig.call(history, completion(assistant(f"Step {number}.", *tools)), session="s")
            done = [user("Go"), assistant(f"Step {number}.", f"c{number}"), result(f"c{number}", "ok")]
            history = done if is_one_turn else [user(f"Question {number}")]
            rig.tick(0 if is_one_turn else 3600)
    return only_trace().calls


class HeldParts:
    """Keeps back every part but the first window."""

    def __init__(self, page):
        self._page, self._held, self._is_holding = page, [], True
        page.route("**/api/spans?*", lambda route: self._held.append(route) if self._is_holding else route.continue_())

    def release(self):
        eventually(lambda: self._page.evaluate("true") and self._held)  # Playwright listens only while it is asked
        self._is_holding = False
        self._held.pop().continue_()
        expect(self._page.locator(".call")).to_have_count(CALLS)
        expect(self._page.locator("#title")).not_to_contain_text("loading")
        self._page.evaluate(FRAMES)


@pytest.mark.parametrize(("is_one_turn", "number"), [(True, CALLS), (True, 200), (False, 200)])
def test_a_linked_step_comes_first_and_stays_put_while_the_rest_loads(page, url, is_one_turn, number):
    calls, parts = record(is_one_turn=is_one_turn), HeldParts(page)
    page.goto(f"{url}#/s/conversation/{calls[number - 1].id}?q=step")
    step = page.locator(".target > .own")
    expect(step).to_contain_text(f"Call {number}")
    expect(step).to_be_in_viewport()
    expect(page.locator("#title")).to_contain_text("loading")
    expect(page.locator("#stats")).to_contain_text(f"{CALLS}model calls")
    assert page.locator(".call").count() <= 100
    page.evaluate(FRAMES)
    top = step.bounding_box()["y"]
    parts.release()
    assert step.bounding_box()["y"] == pytest.approx(top, abs=2)
    expect(step.locator("mark")).to_have_text("Step")
    from_the_link = page.locator(SHOWN).all_text_contents()
    page.goto("about:blank")
    page.goto(f"{url}#/s/timeline")  # this loads all of it before any is drawn
    page.get_by_text("Conversation", exact=True).click()
    expect(page.locator(".call")).to_have_count(CALLS)
    assert from_the_link == page.locator(SHOWN).all_text_contents()
    assert page.locator(".pause").count() == (0 if is_one_turn else page.locator(".turn").count() - 1)


def test_the_end_of_the_first_screen_is_not_followed(page, url):
    record(is_one_turn=False)
    parts = HeldParts(page)
    page.goto(f"{url}#/s")
    expect(page.locator(".call").first).to_contain_text("Call 1")
    for _ in range(30):  # the height settles as steps come into sight
        page.evaluate("() => { byId('view').scrollTop = 1e9; return new Promise(requestAnimationFrame); }")
    last_shown = page.locator(".call").nth(page.locator(".call").count() - 1)
    parts.release()
    expect(last_shown).to_be_in_viewport()


def test_a_key_finds_a_failure_that_is_not_loaded_and_a_call_made_meanwhile_arrives(page, url):
    calls, held = record(is_one_turn=True), []
    page.route("**/api/spans?*", lambda route: held.append(route), times=1)
    page.goto(f"{url}#/s/conversation/{calls[-1].id}")
    expect(page.locator(".target")).to_be_in_viewport()
    page.keyboard.press("f")
    with Rig() as rig:
        rig.tick(3600)
        rig.call([user("One more")], "The latest", session="s")
    eventually(lambda: page.evaluate("true") and held)
    held[0].continue_()
    expect(page.locator(".target")).to_contain_text("Overloaded")
    expect(page.locator(".call").last).to_contain_text("The latest")
