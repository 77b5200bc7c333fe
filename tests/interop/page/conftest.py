import subprocess

import pytest
from playwright.sync_api import expect, sync_playwright

from support.world import chromium_options

expect.set_options(timeout=30_000)


@pytest.fixture
def page(world):
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(**chromium_options(world.env))
        page, errors = browser.new_page(locale="en-US", timezone_id="UTC"), []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda message: "Security Policy" in message.text and errors.append(message.text))
        yield page
        browser.close()
    assert errors == []


@pytest.fixture
def serve(world):
    def start(*options):
        return world.spawn("ui", "--no-open", *options, stdout=subprocess.PIPE, text=True).stdout.readline().strip()

    return start


@pytest.fixture
def url(serve):
    return serve()
