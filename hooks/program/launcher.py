"""Points each provider's SDK at the gateway, unless the program may have meant another place."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from relay.apis.providers import ANTHROPIC
from relay.hooks.claude.settings import USER_AGENT, has_default_url, refusal_of_managed
from relay.hooks.common.launcher import AgentPlan
from relay.hooks.common.settings import read_dotenvs, read_settings
from relay.masking.known_secrets import credentials_in
from relay.net.outbound import BASE_URL, BYPASS_VARIABLES, CA_VARIABLES, PROXY_VARIABLES, Network
from relay.spec.api import Provider
from relay.spec.launch import Invocation
from relay.util.jsonio import string

_KEY_VARIABLES = ("OPENAI_API_KEY", "ANTHROPIC_API_KEY", "GEMINI_API_KEY", "AZURE_OPENAI_API_KEY", "OPENROUTER_API_KEY")
_AWS_VARIABLES = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")


class ProgramPlan(AgentPlan):
    can_deny_tools = False

    def __init__(self, invocation: Invocation) -> None:
        super().__init__(invocation)
        self.hooks = "none: this program is recorded from its traffic"
        self._files = {str(path): values for path, values in read_dotenvs(self.argv).items() if values}
        self.dotenvs = list(self._files.values())
        self.credentials = [each for values in self.dotenvs for each in credentials_in(values)]
        if invocation.proxy:
            self._go_by_proxy(invocation.proxy.url_variables)
        else:
            self._go_by_base_urls()
        has_own_bypass = any(name in values for values in self.dotenvs for name in BYPASS_VARIABLES)
        self.bypasses_proxy = bool(self.environment) or not has_own_bypass
        self.environment |= invocation.stand_in_keys(*_KEY_VARIABLES)
        has_aws_login = any(map(invocation.environment.get, (*_AWS_VARIABLES, "AWS_PROFILE")))  # its tools may need it
        if invocation.replay and invocation.replay.apis & {"converse", "invoke"} and not has_aws_login:
            self.environment |= invocation.stand_in_keys(*_AWS_VARIABLES)

    def _go_by_proxy(self, url_variables: Sequence[str]) -> None:
        doubt = self._unseen_network()
        if doubt and "route" not in self.invocation.flagged:
            self.leave_alone("Model calls", doubt, "export that variable")
            return
        if doubt:
            self.notices.append(f"{doubt}, which the proxy route overrides. Export it, and relay will use it too.")
        # To open a host sends nothing there, so a file that may not be read can name one.
        urls = [values[name] for values in self.dotenvs for name in url_variables if name in values]
        self.environment = self.invocation.proxied(self, Network(self.invocation.environment), urls)

    def _go_by_base_urls(self) -> None:
        invocation, network, unasked = self.invocation, Network(self.invocation.environment), ""
        unseen = self._unseen_network() if invocation.route == BASE_URL else ""
        for provider in invocation.providers:
            own = invocation.environment.get(provider.client_variable) or None
            url = provider.client_url(invocation.gateway_url, invocation.chained(provider, own), own)
            if not url:
                unasked += f" {provider.calls} are recorded with --route proxy, or once {provider.flag} is given."
            elif unseen and provider.key not in invocation.flagged:
                self.leave_alone(provider.calls, unseen, "export that variable")
            # With its own variable set, the program already chooses between that and the others, as it will with ours.
            elif invocation.reroutes(self, provider, own, network, "" if own else self._other_place(provider)):
                self.environment[provider.client_variable] = url
        self.if_silent = "the program's traffic was left alone."
        if self.environment:
            self.if_silent = (
                f"the program made no model call, or it ignores {' and '.join(self.environment)}. "
                f"--route proxy also records a URL that is written in its code.{unasked}"
            )
        # The program may start Claude Code, which fetches no managed settings under a third party's URL.
        has_chosen_a_url = ANTHROPIC.key in invocation.flagged or not has_default_url(invocation.environment)
        if ANTHROPIC.client_variable in self.environment and not (has_chosen_a_url or invocation.replay):
            self.client_checks[USER_AGENT] = partial(refusal_of_managed, invocation)

    def _other_place(self, provider: Provider) -> str:
        """Explain why our variable could send the program's calls where it did not mean them to go."""
        upstream = (self.invocation.chained(provider, None) or provider.default_url).rstrip("/")
        others = (source for source, url in self._urls_named_for(provider) if url.rstrip("/") not in ("", upstream))
        return next(others, "")

    def _urls_named_for(self, provider: Provider) -> Iterator[tuple[str, str]]:
        """Yield where the program may find a base URL, in words, and what stands there."""
        environment = self.invocation.environment
        for name in (provider.client_variable, *provider.rival_variables):
            for source, values in (("the environment", environment), *self._files.items()):
                yield f"{source} sets {name}", values.get(name, "")
        if provider is ANTHROPIC:  # its SDKs let our variable beat a profile, and a program may choose any in code
            folder = Path(environment.get("ANTHROPIC_CONFIG_DIR") or Path.home() / ".config/anthropic")
            for path in sorted(folder.glob("configs/*.json")):
                yield f"{path} sets base_url", string(read_settings(path).get("base_url"))

    def _unseen_network(self) -> str:
        """Explain which proxy or CA variable the program may get from a file, where relay cannot follow it."""
        exported = {name.upper() for name, value in self.invocation.environment.items() if value}
        has_proxy = bool(exported.intersection(PROXY_VARIABLES))
        for path, values in self._files.items():
            for name in (*PROXY_VARIABLES, *CA_VARIABLES, *(BYPASS_VARIABLES if has_proxy else ())):
                if name in values and name.upper() not in exported:
                    return f"{path} sets {name}"
        return ""
