"""Gets hooks into Hermes for one run: shell hooks or the plugin, as leased entries in its config."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from relay.hooks.common.arguments import last_value
from relay.hooks.common.conventions import is_on
from relay.hooks.common.settings import read_dotenv
from relay.hooks.hermes import install, yaml_edit
from relay.hooks.hermes.home import Allowlist, HermesConfig, Installation, find_home, named_profile
from relay.hooks.hermes.install import leased
from relay.hooks.hermes.plugin import AUXILIARY_EVENTS, EVENTS, MIXTURE, TOOLS_VARIABLE
from relay.masking.known_secrets import credentials_in
from relay.net.addresses import loopback_port
from relay.net.outbound import PROXY_VARIABLES, Network
from relay.spec.launch import Invocation, Plan, Replay
from relay.util.errors import RelayError
from relay.util.jsonio import obj, string

_RUN_PLUGIN = "relay-run"
_CA_VARIABLE = "HERMES_CA_BUNDLE"
_URL_VARIABLES = {"anthropic": "ANTHROPIC_BASE_URL", "openai-api": "OPENAI_BASE_URL"}  # by Hermes's provider
_ACCEPT = "HERMES_ACCEPT_HOOKS"
MIDDLEWARE_STATES = {
    True: "this Hermes has it, so the plugin can stop a call",
    False: "this Hermes has none, so only routed calls can be stopped",
    None: "not known, since Hermes's code was not found; under a policy, a call that relay cannot stop ends the run",
}


def _config_paths(invocation: Invocation) -> list[Path]:
    """Return the configs to hook.

    `hooks_path` serves a home that we cannot see, but may be stale, so the usual counts too.
    """
    arguments = [*invocation.command[1:], *invocation.arguments]
    usual = find_home(invocation.environment, arguments) / "config.yaml"
    if named_profile(arguments):
        return [usual] if usual.parent.exists() else []  # else Hermes says that there is no such profile
    named = Path(invocation.settings.get("hooks_path") or usual)
    return [named, usual] if named.resolve() != usual.resolve() and usual.exists() else [named]


def default_style(installed: Installation, configs: list[HermesConfig]) -> str:
    """Prefer the plugin wherever it surely works, since shell hooks cut long requests and miss some calls."""
    has_middleware = installed.has_middleware() and not any(each.isolates_plugins for each in configs)
    return "plugin" if has_middleware or any(map(install.has_plugin, configs)) else "shell"


def plan(invocation: Invocation) -> Plan:
    installed = Installation(invocation.command[0])
    result = Plan([*invocation.command, *invocation.arguments], invocation.upstream, version=installed.version())
    configs = [HermesConfig(path) for path in _config_paths(invocation)]
    events = (*EVENTS, *AUXILIARY_EVENTS) if installed.has_auxiliary_hooks() else EVENTS
    commands = dict.fromkeys(events, invocation.forwarder("hermes"))
    is_tui = any(_is_tui(invocation, config) for config in configs)
    usual = invocation.settings.get("hooks") or default_style(installed, configs)
    has_guards = invocation.policy.may_stop or invocation.policy.tool_rules
    needs_plugin = is_tui or invocation.replay or (has_guards and not any(each.isolates_plugins for each in configs))
    style = invocation.hook_style or ("plugin" if needs_plugin else usual)
    if style == "shell" and is_tui:
        result.notices.append("Hermes's TUI fires no shell hooks; use --hooks plugin to record them.")
    if any(install.has_plugin(config) and not install.is_plugin_current(config) for config in configs):
        result.notices.append("Hermes has another version of relay's plugin. Renew it with: relay install hermes")
    strangers = [
        hook
        for config in configs
        for hook in Allowlist(config.path.parent).unapproved(config.hooks())
        if hook not in config.forwarders() and not config.data.get("hooks_auto_accept")
    ]
    if not strangers:
        result.environment[_ACCEPT] = "1"
    elif style == "shell":
        result.notices.append(
            f"you have Hermes hooks that you have not approved ({strangers[0][0]}), and {_ACCEPT} would approve them "
            "for good. So only relay's hooks are approved, through the allowlist."
        )
    for config in configs:
        result.hooks += _describe(config, style, commands)
        result.credentials += config.credentials()
    # Hermes lets it beat the environment.
    dotenv = {name: value for each in configs for name, value in read_dotenv(each.path.with_name(".env")).items()}
    environment = {**invocation.environment, **dotenv}
    result.upstream = replace(result.upstream, network=Network(environment, (_CA_VARIABLE,)))
    result.credentials += credentials_in(dotenv)  # hooks come before the first request that carries one
    result.if_silent = (
        "Hermes opens a session only at the first prompt. If you sent one, its hooks did not fire "
        "(safe mode skips them): run relay doctor hermes."
    )
    urls = [url for config in configs for url in _urls_in_use(invocation, config, environment)]
    if ports := {loopback_port(url) or 0 for url in urls} & invocation.relay_ports:
        # Hooks here and traffic there would make two records of each call.
        result.environment["NEMO_RELAY_GATEWAY_URL"] = daemon = f"http://127.0.0.1:{min(ports)}"
        result.notices.append(f"Hermes is routed through the relay at {daemon}, so its hooks go there too.")
        result.if_silent = ""
    elif invocation.proxy:
        _go_by_proxy(invocation, installed, configs, dotenv, result)

    has_hooks = (style == "plugin" or not is_tui) and not _is_safe_mode(invocation, environment)
    _apply_policy(invocation, installed, configs, style, result, has_hooks=has_hooks)
    _check_codex_runtime(invocation, configs, result)
    if invocation.policy.limits and result.is_routed and not (result.asks_the_enforcer or invocation.proxy):
        _check_side_calls(invocation, configs, result)
    if invocation.replay:
        _refuse_another_folder(invocation.replay, configs[0], environment)
        result.environment |= _replay_variables(invocation, invocation.replay, configs[0])

    def prepare(undo: contextlib.ExitStack) -> None:
        for config in configs:
            try:
                undo.enter_context(_hooked(config, style, commands, approve=bool(strangers)))
            except OSError as error:
                cause = f"cannot add hooks to {config.path}: {error.strerror}."
                if invocation.policy.failure_mode or invocation.replay:
                    raise RelayError(f"the policy cannot hold: {cause} Check its permissions.") from None
                result.notices.append(f"{cause} Only routed traffic is recorded.")

    result.prepare = prepare
    return result


def _apply_policy(
    invocation: Invocation,
    installed: Installation,
    configs: list[HermesConfig],
    style: str,
    result: Plan,
    *,
    has_hooks: bool,
) -> None:
    policy, has_middleware = invocation.policy, installed.has_middleware()
    is_outdated = any(install.has_plugin(each) and not install.is_plugin_current(each) for each in configs)
    if daemon := result.environment.get("NEMO_RELAY_GATEWAY_URL"):
        result.hook_obstacle = f"Hermes's hooks go to the relay at {daemon}. Start plain hermes, under its policy."
    elif not has_hooks:
        result.hook_obstacle = "Hermes fires no hooks in safe mode, nor shell hooks under --tui. Leave that option out."
    elif style == "plugin" and is_outdated:
        result.hook_obstacle = "Hermes has another version of relay's plugin. Renew it with: relay install hermes"
    result.can_deny_tools = not result.hook_obstacle
    can_ask = has_middleware is not False and not any(each.isolates_plugins for each in configs)
    result.asks_the_enforcer = result.can_deny_tools and style == "plugin" and can_ask
    result.is_routed |= any(_is_ours(url, invocation) for each in configs for url in each.base_urls()[:1])
    usual_model = string(obj(configs[0].data.get("model")).get("default"))
    if _provider(invocation, configs[0]) != MIXTURE:  # its model is the name of a preset
        result.model = last_value(invocation.arguments, "-m", "--model") or usual_model
    if not policy:
        return
    result.hooks += f"middleware: {MIDDLEWARE_STATES[has_middleware]}\n"
    result.environment |= {"NEMO_RELAY_GATE": policy.failure_mode} if policy.failure_mode else {}


def _provider(invocation: Invocation, config: HermesConfig) -> str:
    flagged = last_value([*invocation.command[1:], *invocation.arguments], "--provider")
    configured = string(obj(config.data.get("model")).get("provider"))
    return (flagged or configured or invocation.environment.get("HERMES_INFERENCE_PROVIDER", "")).strip().lower()


def _urls_in_use(invocation: Invocation, config: HermesConfig, environment: dict[str, str]) -> list[str]:
    """Return the main model's URLs. If the config names none, a variable does, which an outer run may have set."""
    variable = _URL_VARIABLES.get(_provider(invocation, config), "")
    return config.base_urls() or [environment.get(variable, "")]


def _is_safe_mode(invocation: Invocation, environment: dict[str, str]) -> bool:
    """Tell whether Hermes will load no plugin and no hook. It takes any unambiguous start of an option's name."""
    words = (*invocation.command[1:], *invocation.arguments)
    is_flagged = any(word.startswith("--sa") and "--safe-mode".startswith(word) for word in words)
    return is_flagged or is_on(environment, "HERMES_SAFE_MODE")


def _check_codex_runtime(invocation: Invocation, configs: list[HermesConfig], result: Plan) -> None:
    for config in configs:
        if not (setting := config.codex_setting(_provider(invocation, config))):
            continue
        cause = f"{setting} is codex_app_server in {config.path}, so Codex makes the model calls and runs the tools"
        mend = "Remove that setting, or use relay codex."
        if invocation.replay:
            raise RelayError(f"the replay cannot hold: {cause}. {mend}")
        if invocation.policy.failure_mode:
            raise RelayError(f"the policy cannot hold: {cause}. {mend}")
        result.notices.append(f"{cause}. Hermes reports none of them, nor their tokens or the turn's answer. {mend}")


def _check_side_calls(invocation: Invocation, configs: list[HermesConfig], result: Plan) -> None:
    """Without the plugin, a side call is counted only if it follows the main model to the gateway."""
    for config in configs:
        for task, url in config.side_providers().items():
            if _is_ours(url, invocation):
                continue
            fault = (
                f"the budget cannot hold: auxiliary.{task} in {config.path} has a provider of its own, whose calls "
                "relay would not see. Pass --hooks plugin or --route proxy."
            )
            if not invocation.policy.only_observes:
                raise RelayError(fault)
            result.notices.append(fault)


def _refuse_another_folder(replay: Replay, config: HermesConfig, environment: dict[str, str]) -> None:
    folder = string(obj(config.data.get("terminal")).get("cwd")) or environment.get("TERMINAL_CWD", "")
    is_elsewhere = folder not in ("", "auto", "cwd") and Path(folder).expanduser().resolve() != Path.cwd()
    if is_elsewhere and not replay.skips_tools:
        raise RelayError(
            f"Hermes would run its tools in {folder}, not here. "
            f"Remove terminal.cwd from {config.path}, and unset TERMINAL_CWD."
        )


def _replay_variables(invocation: Invocation, replay: Replay, config: HermesConfig) -> dict[str, str]:
    variables = {"NEMO_RELAY_GATE": "closed"} | ({TOOLS_VARIABLE: "recorded"} if replay.skips_tools else {})
    provider = string(obj(config.data.get("model")).get("provider"))
    if not (provider or config.base_urls()) and replay.is_offline:  # it has not been set up, as in CI
        variables |= {"HERMES_INFERENCE_PROVIDER": "custom", "HERMES_INFERENCE_MODEL": replay.model}
        variables["CUSTOM_BASE_URL"] = f"{invocation.gateway_url}/v1"
    own_key = re.sub(r"\W", "_", provider.upper() or "OPENAI") + "_API_KEY"
    return variables | invocation.stand_in_keys(own_key)


def _is_ours(url: str, invocation: Invocation) -> bool:
    return "NEMO_RELAY_GATEWAY_URL" in url or url.startswith(invocation.gateway_url)


def _wanted(config: HermesConfig, style: str, commands: dict[str, str]) -> yaml_edit.Additions:
    if style == "shell":
        return {("hooks", event): {"command": commands[event]} for event in config.missing_events(commands)}
    is_there = install.has_plugin(config) or _RUN_PLUGIN in yaml_edit.items_at(config.data, install.ENABLED)
    return {} if is_there else {install.ENABLED: _RUN_PLUGIN}


@contextlib.contextmanager
def _hooked(config: HermesConfig, style: str, commands: dict[str, str], *, approve: bool) -> Iterator[None]:
    needs_plugin = style == "plugin" and not install.has_plugin(config)
    folder = config.path.parent / "plugins" / _RUN_PLUGIN if needs_plugin else None
    with leased(config.path, lambda current: _wanted(current, style, commands), folder):
        if folder:
            install.write_plugin(folder)
        if approve:
            Allowlist(config.path.parent).approve(HermesConfig(config.path).forwarders())
        yield


def _describe(config: HermesConfig, style: str, commands: dict[str, str]) -> str:
    wanted = _wanted(config, style, commands)
    if style == "plugin":
        return f"the in-process plugin, {'for this run' if wanted else 'already installed'}, in {config.path}\n"
    lines = [f"{event}: {commands[event] if ('hooks', event) in wanted else '(already there)'}" for event in commands]
    return "\n".join([f"in {config.path}, for this run", *lines, ""])


def _is_tui(invocation: Invocation, config: HermesConfig) -> bool:
    is_default = (
        yaml_edit.at(config.data, ("display", "interface")) == "tui" or invocation.environment.get("HERMES_TUI") == "1"
    )
    return "--tui" in invocation.arguments or (is_default and "--cli" not in invocation.arguments)


def _go_by_proxy(
    invocation: Invocation, installed: Installation, configs: list[HermesConfig], dotenv: dict[str, str], result: Plan
) -> None:
    own_cas = [config.path for config in configs if "ssl_ca_cert" in config.text]
    if fixed := [name for name in (*PROXY_VARIABLES[:2], _CA_VARIABLE, "SSL_CERT_FILE") if name in dotenv]:
        result.notices.append(f"only hooks are recorded: Hermes's .env sets {fixed[0]}. Export it instead.")
    elif own_cas:
        result.notices.append(f"only hooks are recorded: {own_cas[0]} sets ssl_ca_cert. Export {_CA_VARIABLE} instead.")
    else:
        urls = [url for config in configs for url in config.all_base_urls()]
        urls += [value for name, value in dotenv.items() if name.endswith("_BASE_URL")]
        if invocation.replay and invocation.replay.is_offline:  # a side call may fall back on any of these
            urls += [value for name, value in invocation.environment.items() if name.endswith("_BASE_URL")]
            urls += installed.provider_urls(configs[0].path.parent)
        result.environment |= invocation.proxied(result, result.upstream.network, urls)
