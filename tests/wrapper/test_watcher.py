"""The page and the daemon follow the logs as they grow."""

import signal
import time

import psutil
import pytest

from support.agents import METADATA_ONLY
from support.checks import everything_kept
from support.logs import HERMES, lay_out
from support.page import Page
from support.transcripts import Transcript, calls_by_session, calls_of
from support.world import eventually

pytestmark = pytest.mark.slow


def watcher_of(process):
    (watcher,) = eventually(psutil.Process(process.pid).children)
    return watcher


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_the_page_follows_from_the_consent_on_even_in_folders_that_are_made_later(world):
    page = Page(world)
    assert page.calls() == {}
    world.run("import")
    log = Transcript(world.home / ".claude")
    for _ in range(3):
        log.turn()
        eventually(lambda: page.calls() == calls_of(log))
    other = Transcript(world.home / ".claude", project="other").turn()
    eventually(lambda: page.calls() == calls_of(log, other))
    lay_out(world.home, HERMES)
    eventually(lambda: sum(page.calls().values()) == 4 + 15)
    assert "warning" not in page.log_path.read_text()


def test_the_page_keeps_to_a_config_that_changes_while_it_is_open(world):
    world.run("import")
    page = Page(world)
    log = Transcript(world.home / ".claude").turn("A public wombat.")
    eventually(lambda: page.calls() == calls_of(log))
    world.user_config(METADATA_ONLY, "plugins.toml")
    log.turn("A private quokka.")
    eventually(lambda: page.calls() == calls_of(log))
    assert "quokka" not in everything_kept(world)
    world.user_config("logs.follow = false")
    Transcript(world.home / ".claude").turn()
    time.sleep(1)
    assert page.calls() == calls_of(log)


def test_the_daemon_follows_and_its_watcher_ends_with_it(world):
    world.run("import")
    with world.gateway() as gateway:
        watcher = watcher_of(gateway.process)
        log = Transcript(world.home / ".claude").turn()
        config = world.root / "unfollowing.toml"
        config.write_text("logs.follow = false")
        eventually(lambda: log.id in world.run("--config", config, "sessions", "--json").stdout)
    assert has_ended(watcher)
    assert calls_by_session(world) == calls_of(log)


def test_the_watcher_does_not_outlive_a_killed_page(world):
    world.run("import")
    page = Page(world)
    watcher = watcher_of(page.process)
    page.process.send_signal(signal.SIGKILL)
    eventually(lambda: has_ended(watcher))


def test_a_watcher_that_dies_is_reported(world):
    world.run("import")
    page = Page(world)
    watcher_of(page.process).kill()
    eventually(lambda: "the watcher of the agents' logs stopped" in page.log_path.read_text())
    assert page.calls() == {}


def test_show_follows_a_bare_session_as_its_log_grows(world):
    log = Transcript(world.home / ".claude")
    log.at = time.time()
    log.turn("First.")
    world.run("import")
    with (printed := world.root / "shown").open("wb") as output:
        shown = world.spawn("show", "--follow", stdout=output, stderr=output)
    eventually(lambda: "First." in printed.read_text())
    log.turn("Second.")
    eventually(lambda: "Second." in printed.read_text())
    watcher = watcher_of(shown)
    shown.send_signal(signal.SIGINT)
    assert (shown.wait(60), has_ended(watcher), "Traceback" in printed.read_text()) == (0, True, False)
