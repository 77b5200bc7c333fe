"""A project's prices are for its own sessions, wherever they are asked for."""

import pytest

from relay.config import trust
from relay.config.load import load, project_risks
from relay.wrapper.registry import REGISTRY

CHEAP = '[prices."a-*"]\ninput = 1\noutput = 2\n'
USERS = '[prices."b-*"]\ninput = 3\noutput = 4\n'
A, B = {"a-*": {"input": 1, "output": 2}}, {"b-*": {"input": 3, "output": 4}}


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "user"))
    monkeypatch.setenv("NEMO_RELAY_DATA_DIR", str(tmp_path / "data"))
    monkeypatch.chdir(tmp_path)

    def write(name, text):
        path = tmp_path / name / ("nemo-relay" if name == "user" else ".nemo-relay") / "config.toml"
        path.parent.mkdir(parents=True)
        path.write_text(text)
        return tmp_path / name

    return write


@pytest.mark.parametrize("asked_in", [".", "hobby", "work"])
def test_a_folder_has_the_same_prices_wherever_they_are_asked_for(write, monkeypatch, asked_in):
    hobby, work = write("hobby", CHEAP), write("work", "")
    write("user", USERS)
    monkeypatch.chdir(asked_in)
    settings = load(REGISTRY)
    assert settings.prices_for(str(hobby)) == settings.prices_for(str(hobby / "since/deleted")) == A | B
    assert [settings.prices_for(folder) for folder in (str(work), "/gone", "", "hobby", "/a\0b")] == [B] * 5


def test_the_users_price_for_a_model_beats_the_projects(write):
    hobby = write("hobby", CHEAP)
    write("user", USERS.replace("b-*", "a-*"))
    assert load(REGISTRY).prices_for(str(hobby)) == {"a-*": B["b-*"]}


def test_an_explicit_file_prices_every_folder(write):
    hobby, given = write("hobby", CHEAP), write("given", USERS)
    assert load(REGISTRY, given / ".nemo-relay/config.toml").prices_for(str(hobby)) == B


def test_a_broken_file_is_named_once_and_only_if_it_has_prices(write, caplog):
    without, with_prices = write("without", "[oops"), write("with", CHEAP + "[oops")
    settings = load(REGISTRY)
    assert [settings.prices_for(str(each)) for each in (without, with_prices, with_prices / "src")] == [{}] * 3
    (warning,) = caplog.messages
    assert f"{with_prices}/.nemo-relay/config.toml is not valid TOML" in warning


def test_under_a_cost_limit_a_projects_prices_wait_for_trust(write, caplog):
    hobby = write("hobby", CHEAP)
    write("user", "[policy.day]\nmax_cost = 1\n")
    assert load(REGISTRY).prices_for(str(hobby)) == {}
    trust.record_trust(hobby, project_risks(hobby, REGISTRY))
    assert load(REGISTRY).prices_for(str(hobby)) == A
    (warning,) = caplog.messages
    assert "relay trust" in warning
