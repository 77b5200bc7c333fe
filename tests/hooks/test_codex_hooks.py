"""When Codex will run relay's hooks, and so keep to tool rules."""

import pytest

from relay.config.settings import Settings
from relay.spec.policy import policy_of
from relay.util.errors import RelayError
from relay.wrapper.registry import REGISTRY
from relay.wrapper.run.launch import Launch, check_policy
from support.agents import plan
from support.world import write

OFF, ON = "[features]\nhooks = false", "[features]\nhooks = true"
POLICY = policy_of({"deny": [{"tool": "Bash"}]}, is_daemon=False, adds_cache_markers=False)


@pytest.fixture
def launch(world, monkeypatch):
    def check(files, arguments):
        monkeypatch.setattr("relay.hooks.codex.config._SYSTEM", world.root / "etc")
        for name, text in files.items():
            write(world.root / name, text)
        made = plan("codex", *arguments, policy=POLICY)
        check_policy(Launch(Settings(policy=POLICY), REGISTRY.agents_by_name["codex"], [], []), made)
        return made

    return check


@pytest.mark.parametrize(
    ("files", "arguments", "mend"),
    [
        ({"etc/requirements.toml": OFF}, ["--enable", "hooks"], "administrator"),
        ({"etc/requirements.toml": "allow_managed_hooks_only = true"}, [], "administrator"),
        ({"home/.codex/config.toml": "features.codex_hooks = false"}, [], "Switch them on"),
        ({"home/.codex/config.toml": ON, "project/.codex/config.toml": OFF}, [], "Switch them on"),
        ({}, ["exec", "--disable", "hooks"], "Switch them on"),
        ({}, ["-c", "features.hooks=false"], "Switch them on"),
        ({}, ["--remote", "ws://codex.test"], "Launch that one"),
    ],
)
def test_with_hooks_off_a_launch_with_rules_is_refused(launch, files, arguments, mend):
    with pytest.raises(RelayError, match=f"tool rules do not hold.*{mend}"):
        launch(files, arguments)


@pytest.mark.parametrize(
    ("files", "arguments"),
    [
        ({"home/.codex/config.toml": OFF}, ["--enable", "hooks"]),
        ({"home/.codex/config.toml": OFF, "etc/requirements.toml": ON}, []),
    ],
)
def test_a_higher_layer_switches_them_on_again(launch, files, arguments):
    assert "--deny-on-failure" in launch(files, arguments).hooks
