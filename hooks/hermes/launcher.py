"""Gets hooks into Hermes for one run: shell hooks or the plugin, as leased entries in its config."""

import contextlib
import re
from pathlib import Path

from relay.hooks.common.conventions import is_on
from relay.hooks.common.launcher import AgentPlan, overriding_variable
from relay.hooks.common.settings import last_value, read_dotenv
from relay.hooks.hermes import install
from relay.hooks.hermes.home import HermesConfig, Installation, find_home, is_forwarder, named_profile
from relay.hooks.hermes.plugin import AUXILIARY_EVENTS, EVENTS, MIXTURE, TOOLS_VARIABLE
from relay.hooks.hermes.yaml_edit import Additions
from relay.masking.known_secrets import credentials_in
from relay.net.addresses import loopback_port
from relay.net.outbound import Network
from relay.spec.launch import Invocation, Replay
from relay.util.errors import RelayError
from relay.util.structs import replace

_RUN_PLUGIN = "relay-run"
_CA_VARIABLE = "HERMES_CA_BUNDLE"
_URL_VARIABLES = {"anthropic": "ANTHROPIC_BASE_URL", "openai-api": "OPENAI_BASE_URL"}  # by Hermes's provider
_ACCEPT = "HERMES_ACCEPT_HOOKS"
MIDDLEWARE_STATES = {
    True: "this Hermes has it, so the plugin can stop a call",
    False: "this Hermes has none, so only routed calls can be stopped",
    None: "not known, since Hermes's code was not found; under a policy, a call that relay cannot stop ends the run",
}


def default_style(installed: Installation, configs: list[HermesConfig]) -> str:
    """Prefer the plugin wherever it surely works, since shell hooks cut long requests and miss some calls."""
    has_middleware = installed.has_middleware() and not any(each.isolates_plugins for each in configs)
    return "plugin" if has_middleware or any(map(install.has_plugin, configs)) else "shell"


class HermesPlan(AgentPlan):
    def __init__(self, invocation: Invocation) -> None:
        super().__init__(invocation)
        self._installed = Installation(invocation.command[0])
        usual = find_home(invocation.environment, self.argv[1:]) / "config.yaml"
        self._configs = configs = list(map(HermesConfig, self._config_paths(usual)))
        self._first = configs[0] if configs else HermesConfig(usual)
        self._dotenv = {name: value for each in configs for name, value in read_dotenv(each.home / ".env").items()}
        self._variables = {**invocation.environment, **self._dotenv}  # Hermes lets its .env beat the environment
        self.version = self._installed.version()
        # Hooks come before the first request that carries a key.
        self.credentials = [key for each in configs for key in each.credentials()] + credentials_in(self._dotenv)
        if self._provider(self._first) != MIXTURE:  # its model is the name of a preset
            self.model = last_value(invocation.arguments, "-m", "--model") or self._first.setting("model", "default")
        self._add_hooks()
        self._accept_hooks()
        self._route()
        self._check_codex_runtime()
        if invocation.policy.limits and self.is_routed and not (self.asks_the_enforcer or invocation.proxy):
            self._check_side_calls()
        if invocation.policy:
            self.hooks += f"middleware: {MIDDLEWARE_STATES[self._installed.has_middleware()]}\n"
        if invocation.policy.failure_mode:
            self.environment["NEMO_RELAY_GATE"] = invocation.policy.failure_mode
        if invocation.replay:
            self._set_up_replay(invocation.replay)

    def prepare(self, undo: contextlib.ExitStack) -> None:
        for config in self._configs:
            needs_plugin = self._style == "plugin" and not install.has_plugin(config)
            folder = config.home / "plugins" / _RUN_PLUGIN if needs_plugin else None
            try:
                with contextlib.ExitStack() as lease:
                    lease.enter_context(install.leased(config.path, self._wanted, folder))
                    if _ACCEPT not in self.environment:
                        config.allowlist.approve(HermesConfig(config.path).forwarders())
                    undo.push(lease.pop_all())
            except OSError as error:
                cause = f"cannot add hooks to {config.path}: {error.strerror}."
                if self.invocation.policy.failure_mode or self.invocation.replay:
                    raise RelayError(f"the policy cannot hold: {cause} Check its permissions.") from None
                self.notices.append(f"{cause} Only routed traffic is recorded.")

    def _config_paths(self, usual: Path) -> list[Path]:
        """List the configs to hook. `hooks_path` serves a home that we cannot see, but may be stale, so both count."""
        if named_profile(self.argv[1:]):
            return [usual] if usual.parent.exists() else []  # else Hermes says that there is no such profile
        named = Path(self.invocation.settings.get("hooks_path") or usual)
        return [named, usual] if named.resolve() != usual.resolve() and usual.exists() else [named]

    def _add_hooks(self) -> None:
        invocation, configs = self.invocation, self._configs
        is_tui = any(map(self._is_tui, configs))
        is_isolated = any(each.isolates_plugins for each in configs)
        has_guards = invocation.policy.may_stop or invocation.policy.tool_rules
        needs_plugin = is_tui or invocation.replay or (has_guards and not is_isolated)
        usual = invocation.settings.get("hooks") or default_style(self._installed, configs)
        self._style = style = invocation.hook_style or ("plugin" if needs_plugin else usual)
        self._events = (*EVENTS, *AUXILIARY_EVENTS) if self._installed.has_auxiliary_hooks() else EVENTS
        self.hooks = "".join(map(self._describe, configs))
        is_unheard = style == "shell" and is_tui
        if is_unheard:
            self.notices.append("Hermes's TUI fires no shell hooks; use --hooks plugin to record them.")
        if any(install.has_plugin(each) and not install.is_plugin_current(each) for each in configs):
            self.notices.append("Hermes has another version of relay's plugin. Renew it with: relay install hermes")
            self.hook_obstacle = self.notices[-1] if style == "plugin" else ""
        if is_unheard or self._is_safe_mode():
            self.hook_obstacle = (
                "Hermes fires no hooks in safe mode, nor shell hooks under --tui. Leave that option out."
            )
        can_ask = style == "plugin" and not is_isolated and self._installed.has_middleware() is not False
        self.asks_the_enforcer = can_ask and self.can_deny_tools
        self.if_silent = (
            "Hermes opens a session only at the first prompt. If you sent one, its hooks did not fire "
            "(safe mode skips them): run relay doctor hermes."
        )

    def _accept_hooks(self) -> None:
        """Have Hermes accept our hooks by its variable, unless that would approve someone else's too."""
        unapproved = [hook for config in self._configs for hook in config.unapproved(config.hooks())]
        strangers = [event for event, command in unapproved if not is_forwarder(command)]
        if not strangers:
            self.environment[_ACCEPT] = "1"
        elif self._style == "shell":
            self.notices.append(
                f"you have Hermes hooks that you have not approved ({strangers[0]}), and {_ACCEPT} would approve "
                "them for good. So only relay's hooks are approved, through the allowlist."
            )

    def _wanted(self, config: HermesConfig) -> Additions:
        """Return the entries that the config lacks for this run."""
        if self._style == "shell":
            entry = {"command": self.invocation.forwarder("hermes")}
            return {("hooks", event): entry for event in config.missing_events(self._events)}
        is_there = install.has_plugin(config) or _RUN_PLUGIN in config.items_at(install.ENABLED)
        return {} if is_there else {install.ENABLED: _RUN_PLUGIN}

    def _describe(self, config: HermesConfig) -> str:
        wanted, command = self._wanted(config), self.invocation.forwarder("hermes")
        if self._style == "plugin":
            return f"the in-process plugin, {'for this run' if wanted else 'already installed'}, in {config.path}\n"
        lines = [f"{event}: {command if ('hooks', event) in wanted else '(already there)'}" for event in self._events]
        return "\n".join([f"in {config.path}, for this run", *lines, ""])

    def _is_tui(self, config: HermesConfig) -> bool:
        arguments, environment = self.invocation.arguments, self.invocation.environment
        is_default = config.setting("display", "interface") == "tui" or environment.get("HERMES_TUI") == "1"
        return "--tui" in arguments or (is_default and "--cli" not in arguments)

    def _is_safe_mode(self) -> bool:
        """Tell whether Hermes will load no plugin and no hook. It takes any unambiguous start of an option's name."""
        is_flagged = any(word.startswith("--sa") and "--safe-mode".startswith(word) for word in self.argv[1:])
        return is_flagged or is_on(self._variables, "HERMES_SAFE_MODE")

    def _provider(self, config: HermesConfig) -> str:
        named = last_value(self.argv[1:], "--provider") or config.setting("model", "provider")
        return (named or self.invocation.environment.get("HERMES_INFERENCE_PROVIDER", "")).strip().lower()

    def _route(self) -> None:
        self.upstream = replace(self.upstream, network=Network(self._variables, (_CA_VARIABLE,)))
        urls = [url for config in self._configs for url in self._urls_in_use(config)]
        if ports := {loopback_port(url) or 0 for url in urls} & self.invocation.relay_ports:
            # Hooks here and traffic there would make two records of each call.
            self.environment["NEMO_RELAY_GATEWAY_URL"] = daemon = f"http://127.0.0.1:{min(ports)}"
            self.notices.append(f"Hermes is routed through the relay at {daemon}, so its hooks go there too.")
            self.hook_obstacle = f"Hermes's hooks go to the relay at {daemon}. Start plain hermes, under its policy."
            self.asks_the_enforcer = False
            self.if_silent = ""
        elif self.invocation.proxy:
            self._go_by_proxy()
        self.is_routed |= any(self._is_ours(url) for each in self._configs for url in each.base_urls()[:1])

    def _urls_in_use(self, config: HermesConfig) -> list[str]:
        """Return the main model's URLs. If the config names none, a variable does, which an outer run may have set."""
        variable = _URL_VARIABLES.get(self._provider(config), "")
        return config.base_urls() or [self._variables.get(variable, "")]

    def _is_ours(self, url: str) -> bool:
        return "NEMO_RELAY_GATEWAY_URL" in url or url.startswith(self.invocation.gateway_url)

    def _go_by_proxy(self) -> None:
        invocation = self.invocation
        if fixed := overriding_variable(self._dotenv, _CA_VARIABLE, "SSL_CERT_FILE"):
            self.notices.append(f"only hooks are recorded: Hermes's .env sets {fixed}. Export it instead.")
        elif path := next((each.path for each in self._configs if "ssl_ca_cert" in each.text), None):
            self.notices.append(f"only hooks are recorded: {path} sets ssl_ca_cert. Export {_CA_VARIABLE} instead.")
        else:
            urls = [url for config in self._configs for url in config.all_base_urls()]
            urls += [value for name, value in self._dotenv.items() if name.endswith("_BASE_URL")]
            if invocation.is_offline:  # a side call may fall back on any of these
                urls += [value for name, value in invocation.environment.items() if name.endswith("_BASE_URL")]
                urls += self._installed.provider_urls(self._first.home)
            self.environment |= invocation.proxied(self, self.upstream.network, urls)

    def _check_codex_runtime(self) -> None:
        for config in self._configs:
            if not (setting := config.codex_setting(self._provider(config))):
                continue
            cause = f"{setting} is codex_app_server in {config.path}, so Codex makes the model calls and runs the tools"
            mend = "Remove that setting, or use relay codex."
            if self.invocation.replay or self.invocation.policy.failure_mode:
                raise RelayError(f"the {'replay' if self.invocation.replay else 'policy'} cannot hold: {cause}. {mend}")
            self.notices.append(f"{cause}. Hermes reports none of them, nor their tokens or the turn's answer. {mend}")

    def _check_side_calls(self) -> None:
        """Without the plugin, a side call is counted only if it follows the main model to the gateway."""
        faults = [
            f"the budget cannot hold: auxiliary.{task} in {config.path} has a provider of its own, whose calls "
            "relay would not see. Pass --hooks plugin or --route proxy."
            for config in self._configs
            for task, url in config.side_providers().items()
            if not self._is_ours(url)
        ]
        if faults and not self.invocation.policy.only_observes:
            raise RelayError(faults[0])
        self.notices += faults

    def _set_up_replay(self, replay: Replay) -> None:
        config = self._first
        folder = config.setting("terminal", "cwd") or self._variables.get("TERMINAL_CWD", "")
        self.environment["NEMO_RELAY_GATE"] = "closed"
        if replay.skips_tools:
            self.environment[TOOLS_VARIABLE] = "recorded"
        elif folder not in ("", "auto", "cwd") and Path(folder).expanduser().resolve() != Path.cwd():
            mend = f"Remove terminal.cwd from {config.path}, and unset TERMINAL_CWD."
            raise RelayError(f"Hermes would run its tools in {folder}, not here. {mend}")
        provider = config.setting("model", "provider")
        if not (provider or config.base_urls()) and replay.is_offline:  # it has not been set up, as in CI
            self.environment |= {"HERMES_INFERENCE_PROVIDER": "custom", "HERMES_INFERENCE_MODEL": replay.model}
            self.environment["CUSTOM_BASE_URL"] = f"{self.invocation.gateway_url}/v1"
        self.environment |= self.invocation.stand_in_keys(re.sub(r"\W", "_", provider.upper() or "OPENAI") + "_API_KEY")
