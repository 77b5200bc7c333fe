"""Checks a Hermes home for doctor."""

import os
import shlex
import shutil
from collections.abc import Iterator
from pathlib import Path

from relay.config.settings import DEFAULT_BIND
from relay.hooks.hermes import install
from relay.hooks.hermes.home import HermesConfig, Installation, find_home
from relay.hooks.hermes.launcher import MIDDLEWARE_STATES, default_style
from relay.hooks.hermes.plugin import EVENTS
from relay.net.addresses import host_and_port, is_loopback_url
from relay.spec.agent import Check, Checkup
from relay.util.errors import RelayError
from relay.util.text import inflected


def lasting_forwarder() -> list[str] | None:
    try:
        forwarders = HermesConfig(find_home(os.environ) / "config.yaml").forwarders()
    except RelayError:  # `checks` reports it
        return None
    return shlex.split(forwarders[0][1]) if forwarders else None


def _judged(name: str, fault: str, detail_if_ok: str) -> Check:
    """Return a check that fails if there is a fault, which setting Hermes up again would mend."""
    return Check(name, "fail", fault, "run: relay config hermes") if fault else Check(name, "ok", detail_if_ok)


def checks(checkup: Checkup) -> Iterator[Check]:
    config = HermesConfig(find_home(os.environ) / "config.yaml")
    named = checkup.settings.get("hooks_path")
    is_stale = named and Path(named).resolve() != config.path.resolve()
    fault = f"hooks_path is {named}, but Hermes reads {config.path}" if is_stale else ""
    yield _judged("hermes hook file", fault, str(config.path))
    if install.has_leftovers(config.path):
        detail = f"a killed run left entries in {config.path}"
        yield Check("hermes leftovers", "warn", detail, "the next relay hermes removes them")
    else:
        yield Check("hermes leftovers", "ok", "none")
    lasting = [hook for hook in config.forwarders() if "--gateway-url" in hook[1]]
    if lasting:
        yield from _check_lasting_hooks(config, lasting)
    elif install.has_plugin(config):
        yield Check("hermes hooks", "ok", "the plugin is installed")
    else:
        yield Check("hermes hooks", "ok", "relay hermes adds them for each run; plain hermes is not recorded")
    if lasting or install.has_plugin(config):
        yield _check_daemon(checkup)
    installed = Installation(checkup.settings.get("command", "hermes"))
    has_middleware = installed.has_middleware()
    mend = "upgrade Hermes, or pass --route proxy" if has_middleware is False else ""
    yield Check("hermes middleware", "warn" if mend else "ok", MIDDLEWARE_STATES[has_middleware], mend)
    if any(_is_routed(url, checkup) for url in config.base_urls()):
        yield Check("hermes traffic", "ok", "routed through the gateway")
    elif has_middleware and (checkup.settings.get("hooks") or default_style(installed, [config])) == "plugin":
        yield Check("hermes traffic", "ok", "not routed through the gateway; the plugin reports each call")
    else:
        missed = "some side calls" if installed.has_auxiliary_hooks() else "side calls"
        detail = f"not routed through the gateway, so {missed} are missed and long requests are cut"
        yield Check("hermes traffic", "warn", detail, "optional: see Choosing a path in docs/hermes.md")


def _check_lasting_hooks(config: HermesConfig, lasting: list[tuple[str, str]]) -> Iterator[Check]:
    missing = ", ".join(event for event in EVENTS if event not in dict(lasting))
    yield _judged("hermes hooks", missing and f"missing for {missing}", f"all {len(EVENTS)} are installed")
    programs = {shlex.split(command)[0] for _, command in lasting}
    gone = next((program for program in programs if not shutil.which(program)), "")
    yield _judged("hermes hook command", gone and f"{gone} does not exist, or is not executable", ", ".join(programs))
    waiting = len(config.unapproved(lasting))
    are, them = inflected(waiting, "is", "are"), inflected(waiting, "it", "them")
    fault = f"{waiting} {are} not approved, so plain hermes skips {them}" if waiting else ""
    yield _judged("hermes hook approval", fault, "approved")


def _is_routed(url: str, checkup: Checkup) -> bool:
    if "NEMO_RELAY_GATEWAY_URL" in url:
        return True
    return is_loopback_url(url) and (host_and_port(url) == host_and_port(install.DAEMON_URL) or checkup.is_gateway(url))


def _check_daemon(checkup: Checkup) -> Check:
    url = os.environ.get("NEMO_RELAY_GATEWAY_URL") or install.DAEMON_URL
    if checkup.is_gateway(url):
        return Check("daemon", "ok", f"answers at {url}")
    detail = f"nothing answers at {url}, so plain hermes is not recorded"
    return Check("daemon", "warn", detail, f"run: relay --bind {DEFAULT_BIND}")
