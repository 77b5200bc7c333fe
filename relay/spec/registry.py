"""Holds the agents, wire APIs and output formats that one relay knows."""

import importlib
from functools import cached_property
from typing import TYPE_CHECKING, Any

from relay.net.addresses import host_of
from relay.spec.agent import AgentSpec
from relay.spec.api import ApiSpec, Provider
from relay.spec.kept import Kept
from relay.spec.output import FormatSpec
from relay.util.errors import RelayError
from relay.util.structs import Struct

if TYPE_CHECKING:
    from relay.spec.adapter import Adapters
    from relay.spec.codec import Codec


class Registry(Struct, dict=True):
    """Each row names a module with a `SPEC`, or several `SPECS`. It is imported when its kind is first asked for."""

    agent_rows: list[str]
    api_rows: list[str]
    format_rows: list[str]
    program_row: str  # for whatever is none of the agents

    @cached_property
    def agents(self) -> list[AgentSpec]:
        return _specs(self.agent_rows)

    @cached_property
    def apis(self) -> list[ApiSpec]:
        return _specs(self.api_rows)

    @cached_property
    def formats(self) -> dict[str, FormatSpec]:
        return {spec.name: spec for spec in _specs(self.format_rows)}

    @cached_property
    def program(self) -> AgentSpec:
        spec: AgentSpec = _specs([self.program_row])[0]
        return spec

    @cached_property
    def agents_by_name(self) -> dict[str, AgentSpec]:
        """Map both the name that is typed and the name that is recorded to each agent."""
        return {name: agent for agent in self.agents for name in (agent.command, agent.name)}

    @cached_property
    def providers(self) -> list[Provider]:
        """List the providers. The first gets the requests that none can claim."""
        return list(dict.fromkeys(api.provider for api in self.apis if api.provider))

    @cached_property
    def kept(self) -> Kept:
        """Unite the specs' lists. Programs send what agents do, so one capture may need any of them."""
        lists = [agent.kept for agent in (*self.agents, self.program)] + [api.kept for api in self.apis]
        return Kept(*(frozenset().union(*column) for column in zip(*lists, strict=True)))

    @cached_property
    def adapters(self) -> "Adapters":
        from relay.spec.adapter import Adapters

        return Adapters([agent.adapter() for agent in self.agents], self.program.adapter())

    @cached_property
    def codecs(self) -> "dict[str, Codec]":
        return {api.name: api.codec() for api in self.apis}

    @cached_property
    def known_hosts(self) -> list[str]:
        """List patterns of the hosts that serve models."""
        of_providers = (host for each in self.providers for host in (*each.hosts, *each.other_hosts))
        return list(dict.fromkeys([*of_providers, *(host for api in self.apis for host in api.hosts)]))

    @cached_property
    def url_variables(self) -> list[str]:
        """List the variables in which a program may name a host that serves models."""
        of_providers = (name for each in self.providers for name in (each.client_variable, *each.rival_variables))
        return [*of_providers, *(name for api in self.apis for name in api.host_variables)]

    def vendor_at(self, url: str) -> str:
        """Return the provider whose own host this is, if any."""
        host = host_of(url)
        return next((provider.name for provider in self.providers if host in provider.hosts), "")

    def format_of(self, kind: str) -> FormatSpec:
        """Return the format that a kind of destination belongs to."""
        for spec in self.formats.values():
            if kind in spec.kinds:
                return spec
        raise RelayError(f'this relay knows no destination of the kind "{kind}". Use the version that configured it.')


def _specs(rows: list[str]) -> list[Any]:
    specs: list[Any] = []
    for module in map(importlib.import_module, rows):
        specs += module.SPECS if hasattr(module, "SPECS") else [module.SPEC]
    return specs
