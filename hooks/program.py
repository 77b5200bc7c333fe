"""Launches any program that takes its base URL from the environment, as the official SDKs do."""

from dataclasses import replace

from relay.gateway.upstreams import client_base
from relay.hooks.launch import Invocation, Plan


def plan(invocation: Invocation) -> Plan:
    environment, url = invocation.environment, invocation.gateway_url
    own_openai = environment.get("OPENAI_BASE_URL") or None
    openai = invocation.chained("openai_base_url", own_openai)
    anthropic = invocation.chained("anthropic_base_url", environment.get("ANTHROPIC_BASE_URL") or None)
    routing = {"OPENAI_BASE_URL": client_base(url, openai, own_openai), "ANTHROPIC_BASE_URL": url}
    return Plan(
        [*invocation.command, *invocation.arguments],
        replace(invocation.upstream, openai_base_url=openai, anthropic_base_url=anthropic),
        {} if invocation.hooks_only else routing,
        hooks="none: this program is recorded from its traffic",
        if_silent="the program made no model call, or it ignores OPENAI_BASE_URL and ANTHROPIC_BASE_URL.",
    )
