"""Gets hooks and routing into Gemini CLI for one run.

Gemini CLI takes no hooks from a flag or a variable, and only root can add system settings. So a folder of ours stands
among the user's extensions while the run lasts. Its hooks do nothing for a Gemini CLI that we did not launch.
"""

import contextlib
import json
import logging
import os
import re
import shutil
from collections.abc import Mapping
from pathlib import Path

from relay import __version__
from relay.apis.providers import GEMINI
from relay.hooks.common.arguments import GUARD_SECONDS, guard_command, option_values
from relay.hooks.common.conventions import SESSION_REMINDER
from relay.hooks.common.settings import read_dotenvs, shadowed_for_tools
from relay.hooks.gemini.settings import GeminiSettings
from relay.masking.known_secrets import credentials_in
from relay.net.outbound import BASE_URL, BYPASS_VARIABLES, OFF, PROXY_VARIABLES, Network
from relay.spec.launch import Invocation, Plan
from relay.util.errors import RelayError
from relay.util.files import write_atomically
from relay.util.jsonio import Json
from relay.util.locks import is_held, locked_file

RUN_VARIABLE = "GEMINI_CLI_RELAY_RUN"  # by its prefix, it survives the redaction of a hook's environment
_PREFIX = "relay-run-"
_LOCK = ".relay-lock"

log = logging.getLogger("relay")

_TURN_EVENTS = ("SessionStart", "SessionEnd", "BeforeAgent", "AfterAgent")
_TOOL_EVENTS = ("BeforeTool", "AfterTool")  # which name neither the call nor the subagent, so traffic is better
_PROXY_ORDER = ("HTTPS_PROXY", "https_proxy", "HTTP_PROXY", "http_proxy", "ALL_PROXY", "all_proxy")
_HEADERS = "GEMINI_CLI_CUSTOM_HEADERS"
_SHADOWED = (_HEADERS, *PROXY_VARIABLES, *BYPASS_VARIABLES)  # by either route, were they in a .env file
_CODE_ASSIST, _CODE_ASSIST_URL = "CODE_ASSIST_ENDPOINT", "https://cloudcode-pa.googleapis.com"
_URL_VARIABLES = (GEMINI.client_variable, "GOOGLE_VERTEX_BASE_URL", _CODE_ASSIST)
_SIGN_IN = ("security", "auth", "selectedType")
_GOOGLE_LOGINS = ("oauth-personal", "compute-default-credentials")
_SIGN_IN_VARIABLES = {"GOOGLE_GENAI_USE_GCA": "oauth-personal", "GOOGLE_GENAI_USE_VERTEXAI": "vertex-ai"}
_API_KEY = "gemini-api-key"
_MEND = "pass --route proxy"


def hook_entry(run: str, command: str, seconds: int = 5) -> Json:
    command = f'[ "$(printenv {RUN_VARIABLE})" != {run} ] || {command}'
    return {"hooks": [{"type": "command", "name": _name_of(run), "command": command, "timeout": seconds * 1000}]}


def _name_of(run: str) -> str:
    return _PREFIX + run


def _add_extension(extensions: Path, run: str, hooks: Json, undo: contextlib.ExitStack, *, is_required: bool) -> None:
    try:
        _remove_abandoned(extensions)
        _install(undo, extensions / _name_of(run), hooks)
    except OSError as error:
        if is_required:
            cause = f"tool rules do not hold in this run. relay cannot write to {extensions}: {error.strerror}."
            raise RelayError(f"{cause} Check its permissions.") from None
        log.warning("Gemini CLI gets no hooks, so only its traffic is recorded: %s", error)


def _install(stack: contextlib.ExitStack, folder: Path, hooks: Json) -> None:
    if not folder.parent.exists():
        stack.callback(_remove_if_empty, folder.parent)
    folder.parent.mkdir(parents=True, exist_ok=True)
    folder.mkdir(mode=0o700)
    stack.callback(shutil.rmtree, folder, ignore_errors=True)
    stack.enter_context(locked_file(folder / f"{_LOCK}.new"))
    (folder / f"{_LOCK}.new").rename(folder / _LOCK)  # so that no other run ever sees it free
    (folder / "hooks").mkdir()
    write_atomically(folder / "hooks/hooks.json", [json.dumps({"hooks": hooks}).encode()])
    manifest = {"name": folder.name, "version": __version__}
    write_atomically(folder / "gemini-extension.json", [json.dumps(manifest).encode()])


def _remove_abandoned(extensions: Path) -> None:
    """Remove the extensions of runs that were killed, whose locks are free."""
    for path in extensions.glob(f"{_PREFIX}*/{_LOCK}"):
        if os.access(path, os.W_OK) and not is_held(path):
            shutil.rmtree(path.parent, ignore_errors=True)


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()


def plan(invocation: Invocation) -> Plan:
    settings, run = GeminiSettings(invocation.environment, invocation.arguments), os.urandom(8).hex()
    result = Plan([*invocation.command, *invocation.arguments], invocation.upstream, only_provider=GEMINI.name)
    result.credentials = [each for values in settings.dotenvs.values() for each in credentials_in(values)]
    result.if_silent = "Gemini CLI was given no prompt, or its hooks are off and its traffic was not routed."
    network = _network_of(settings.environment)
    result.bypasses_proxy = not settings.doubt_about(BYPASS_VARIABLES)
    result.environment = network.bypass_for_loopback() if result.bypasses_proxy else {}
    if _is_sandboxed(settings):
        result.hooks = "none: a sandbox cannot reach relay"
        result.hook_obstacle = "Gemini CLI's sandbox cannot reach relay. Run it without one."
        result.leave_alone("Model calls and hooks", "Gemini CLI's sandbox cannot reach relay", "run it without one")
        return result
    if routing := _routing(invocation, settings, network, result):
        # The gateway keeps this header to itself.
        headers = [settings.environment.get(_HEADERS), f"x-nemo-relay-conversation-id: {run}"]
        result.environment |= routing | {_HEADERS: ", ".join(filter(None, headers))}
    obstacle, mend = _obstacle_to_hooks(settings)
    if obstacle:
        result.hooks = f"none: {obstacle}"
        result.hook_obstacle = f"Gemini CLI gets no hooks, since {obstacle}. {mend}"
        lost = "only its traffic is" if routing else "nothing is"
        result.notices.append(f"Gemini CLI gets no hooks, so {lost} recorded: {obstacle}.")
    else:
        _add_hooks(invocation, settings, result, run, is_routed=bool(routing))
    return result


def _add_hooks(invocation: Invocation, settings: GeminiSettings, result: Plan, run: str, *, is_routed: bool) -> None:
    forwarder = invocation.forwarder("gemini", "--gateway-url", invocation.gateway_url, "--conversation-id", run)
    events = _TURN_EVENTS if is_routed else _TURN_EVENTS + _TOOL_EVENTS
    hooks = {event: [hook_entry(run, f"exec {forwarder}")] for event in events}
    if is_routed:
        hooks |= _session_reminders(settings, run, forwarder)
    policy = invocation.policy
    if policy.guards_tools:
        hooks["BeforeTool"] = [hook_entry(run, guard_command(forwarder), GUARD_SECONDS)]
    elif policy.tool_rules:
        hooks["BeforeTool"] = [hook_entry(run, f"exec {forwarder}")]
    folder = settings.folder / "extensions"
    result.argv = [*invocation.command, *_with_extension(invocation.arguments, _name_of(run))]
    result.environment[RUN_VARIABLE] = run
    if False in settings.values("hooksConfig", "enabled"):  # in a folder that it may yet trust
        result.hook_obstacle = "Gemini CLI may get no hooks, since hooksConfig.enabled is false. Set it to true."
    result.can_deny_tools = not result.hook_obstacle
    result.prepare = lambda undo: _add_extension(folder, run, hooks, undo, is_required=policy.guards_tools)
    result.hooks = f"an extension, for this run: {folder / _name_of(run)}\n{', '.join(hooks)}: {forwarder}"


def _session_reminders(settings: GeminiSettings, run: str, forwarder: str) -> dict[str, list[Json]]:
    """Requests join the session that a hook named last, so name it again wherever another may have come between.

    That is after a command, which may have run another Gemini CLI, and before each call if sessions run at once.
    """
    payload = f'{{"hook_event_name": "{SESSION_REMINDER}", "session_id": "%s"}}'
    entry = hook_entry(run, f"printf '{payload}' \"$(printenv GEMINI_SESSION_ID)\" | {forwarder}")
    if settings.has_option("--acp", "--experimental-acp"):
        return {"BeforeModel": [entry]}
    return {"AfterTool": [entry | {"matcher": "run_shell_command"}]}


def _with_extension(arguments: list[str], name: str) -> list[str]:
    """Add our extension to --extensions, with which Gemini CLI loads only those that are named."""
    arguments = list(arguments)
    for span, names in list(option_values(arguments, "--extensions", "-e"))[:1]:
        arguments[span] = ["--extensions", name if names.lower() == "none" else f"{names},{name}"]
    return arguments


def _obstacle_to_hooks(settings: GeminiSettings) -> tuple[str, str]:
    """Return the cause and the next step, or two empty strings."""
    if all(value is False for value in settings.values("hooksConfig", "enabled")):
        return "hooksConfig.enabled is false", "Set it to true."
    if any(settings.values("security", "allowedExtensions")):
        return "security.allowedExtensions does not list the extension that carries them", "Remove that setting."
    return "", ""


def _is_sandboxed(settings: GeminiSettings) -> bool:
    if settings.exported.get("SANDBOX"):  # relay is inside it too
        return False
    if chosen := settings.environment.get("GEMINI_SANDBOX", "").strip().lower():
        return chosen not in ("0", "false")
    if settings.doubt_about(["GEMINI_SANDBOX"]):
        return True
    values = settings.values("tools", "sandbox")
    is_configured = any(value.get("enabled") if isinstance(value, dict) else value for value in values)
    return settings.has_option("--sandbox", "-s") or is_configured


def _network_of(environment: Mapping[str, str]) -> Network:
    """Return the network as Gemini CLI sees it: with one proxy for every scheme, and one spelling of NO_PROXY."""
    proxy = next(filter(None, map(environment.get, _PROXY_ORDER)), "")
    bypassed = environment.get("NO_PROXY", environment.get("no_proxy", ""))
    others = {name: value for name, value in environment.items() if name not in _SHADOWED}
    return Network(others | {"HTTPS_PROXY": proxy, "HTTP_PROXY": proxy, "NO_PROXY": bypassed})


def _routing(invocation: Invocation, settings: GeminiSettings, network: Network, result: Plan) -> dict[str, str]:
    """Return the variables that bring the model calls to us, or none if the calls are left alone."""
    if invocation.route == OFF:
        return {}
    if doubt := settings.doubt_about(_SHADOWED):
        result.leave_alone("Model calls", doubt, "export that variable")
        return {}
    if invocation.route != BASE_URL:
        # To open a host sends nothing there, so a file that may not be read can name one.
        sources = [settings.exported, *settings.dotenvs.values()]
        urls = [values[name] for values in sources for name in _URL_VARIABLES if name in values]
        return invocation.proxied(result, network, urls)
    if all(method in _GOOGLE_LOGINS for method in settings.values(*_SIGN_IN)):
        return _routing_of_a_login(invocation, settings, network, result)
    sign_in = _keeping_sign_in(settings)
    if isinstance(sign_in, str):
        result.leave_alone("Model calls", sign_in, _MEND)
        return {}
    own, doubt = settings.environment.get(GEMINI.client_variable), settings.doubt_about([GEMINI.client_variable])
    dotenvs = read_dotenvs()
    if not (own or doubt):
        doubt = shadowed_for_tools(GEMINI.client_variable, dotenvs, (".env", ".gemini/.env"), only_below=True)
    if not invocation.reroutes(result, GEMINI, own, network, doubt):
        return {}
    result.own_client = _user_agents(settings)  # its tools inherit the variable
    result.dotenvs = [*settings.dotenvs.values(), *dotenvs.values()]
    return sign_in | {GEMINI.client_variable: invocation.gateway_url}


def _routing_of_a_login(
    invocation: Invocation, settings: GeminiSettings, network: Network, result: Plan
) -> dict[str, str]:
    """Route a Google login. It calls Code Assist, which has a variable of its own."""
    own = settings.environment.get(_CODE_ASSIST) or _CODE_ASSIST_URL
    if not invocation.reroutes(result, GEMINI, own, network, settings.doubt_about([_CODE_ASSIST])):
        return {}
    result.own_client = ""  # no SDK reads that variable
    return {_CODE_ASSIST: invocation.gateway_url}


def _user_agents(settings: GeminiSettings) -> tuple[str, ...]:
    """Return how its User-Agent may begin. It has another in VS Code, and a custom header can replace both."""
    custom = re.findall(r"(?i)(?:^|,)\s*user-agent\s*:\s*([^,\s]+)", settings.environment.get(_HEADERS, ""))
    return ("GeminiCLI", "CloudCodeVSCode/", *custom)


def _keeping_sign_in(settings: GeminiSettings) -> dict[str, str] | str:
    """Return the variables that keep its way of signing in despite a base URL, or else why there are none."""
    chosen = settings.values(*_SIGN_IN)
    if other := next((each for each in chosen if each not in (None, _API_KEY, "gateway")), None):
        return f'it may sign in with "{other}", for which relay cannot be sure of the URL'
    if all(chosen):
        return {}
    for name, method in _SIGN_IN_VARIABLES.items():
        if any(values.get(name) == "true" for values in (settings.exported, *settings.dotenvs.values())):
            return f'{name} has it sign in with "{method}", for which relay cannot be sure of the URL'
    if settings.environment.get(GEMINI.client_variable):
        return {}
    # With no method chosen, a base URL would itself choose one. The override must have no file to be saved into.
    has_key = any("GEMINI_API_KEY" in values for values in (settings.exported, *settings.dotenvs.values()))
    if has_key and settings.has_option("--prompt", "-p") and not os.path.exists(settings.folder / "settings.json"):
        return {"GEMINI_CLI_AUTH_OVERRIDE": _API_KEY}
    return "no way to sign in is chosen in its settings yet, and a base URL would choose one"
