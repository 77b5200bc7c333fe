import subprocess

import pytest
from playwright.sync_api import expect, sync_playwright

from support.world import World, chromium_options

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    """It must not outlive the module: Playwright keeps an event loop running, beside which `asyncio.run` fails."""
    options = chromium_options(World(tmp_path_factory.mktemp("browser")).env)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(**options)
        yield browser
        browser.close()


@pytest.fixture
def page(browser):
    """Each page has a context of its own, so it shares no cookies, storage or cache with another."""
    with browser.new_context(locale="en-US", timezone_id="UTC") as context:
        page, errors = context.new_page(), []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda message: "Security Policy" in message.text and errors.append(message.text))
        yield page
    assert errors == []


@pytest.fixture
def serve(world):
    def start(*options):
        return world.spawn("ui", "--no-open", *options, stdout=subprocess.PIPE, text=True).stdout.readline().strip()

    return start


@pytest.fixture
def url(serve):
    return serve()
