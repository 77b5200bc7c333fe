"""Describes a launch's plan, for `--print` and `--dry-run`."""

import shlex
from collections.abc import Sequence

from relay.config.settings import Settings
from relay.gateway.upstreams import Upstreams
from relay.masking.secrets import Masker
from relay.net.addresses import without_credentials
from relay.spec.api import Provider
from relay.spec.launch import Plan, Proxying
from relay.store.location import store_path
from relay.wrapper.registry import REGISTRY
from relay.wrapper.render.summary import policy_lines


def describe_plan(plan: Plan, settings: Settings, route: str, flagged: Sequence[Provider]) -> str:
    bases = Upstreams(REGISTRY, plan.upstream).bases
    upstreams = [
        f"{name}: {without_credentials(base)}" for name, base in bases.items() if plan.only_provider in ("", name)
    ]
    sections = {
        "command": [shlex.join(plan.argv)],
        "environment": [f"{name}={value}" for name, value in plan.environment.items()],
        "hooks": plan.hooks.splitlines(),
        "route": [route],
        **(_about_the_proxy(plan, plan.proxying, flagged) if plan.proxying else {"upstreams": upstreams}),
        "policy": list(policy_lines(settings.policy)) or ["none"],
        "exporters": [f"{each.kind}: {each.where}" for each in settings.destinations] or ["none"],
        "store": [str(store_path())],
        "config files": [str(path) for path in settings.files] or ["none"],
    }
    masker = Masker()
    for credential in plan.credentials:
        masker.learn(credential)
    return masker.mask(
        "\n".join(f"{title}:" + "".join(f"\n  {line}" for line in lines) for title, lines in sections.items())
    )


def _about_the_proxy(plan: Plan, proxying: Proxying, flagged: Sequence[Provider]) -> dict[str, list[str]]:
    network = plan.upstream.network
    own_proxy = network.proxy_for("https://any.invalid")
    replaced = [f"{each.hosts[0]}: {without_credentials(plan.upstream.base_urls[each.name])}" for each in flagged]
    return {
        "recorded hosts": [*proxying.hosts, "(all others are tunnelled unread)"],
        "upstreams": [*replaced, "as each request names it" + (", otherwise" if replaced else "")],
        "from relay to the provider": [
            f"proxy: {without_credentials(own_proxy) if own_proxy else 'none'}",
            f"certificates are checked against: {', '.join(['the system', *network.ca_files()])}",
        ],
        "CA": ["made for this run; its key stays in relay's memory, and no trust store is changed"],
    }
