"""Gets hooks and routing into Gemini CLI for one run.

Gemini CLI takes no hooks from a flag or a variable, and only root can add system settings. So a folder of ours stands
among the user's extensions while the run lasts. Its hooks do nothing for a Gemini CLI that we did not launch.
"""

import contextlib
import os
import re
import shutil
from pathlib import Path

from relay import __version__
from relay.apis.providers import GEMINI
from relay.hooks.common.conventions import SESSION_REMINDER
from relay.hooks.common.launcher import GUARD_SECONDS, AgentPlan, guard_command, with_one_proxy
from relay.hooks.common.settings import option_values, read_dotenvs, shadowed_for_tools
from relay.hooks.gemini.settings import GeminiSettings
from relay.masking.known_secrets import credentials_in
from relay.net.outbound import BASE_URL, BYPASS_VARIABLES, OFF, PROXY_VARIABLES, Network
from relay.spec.launch import Invocation
from relay.util.errors import RelayError
from relay.util.files import claimed_folder, write_atomically
from relay.util.jsonio import Json, dumps

RUN_VARIABLE = "GEMINI_CLI_RELAY_RUN"  # by its prefix, it survives the redaction of a hook's environment
_PREFIX = "relay-run-"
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


class GeminiPlan(AgentPlan):
    def __init__(self, invocation: Invocation) -> None:
        super().__init__(invocation, GEMINI.name)
        self._settings = settings = GeminiSettings(invocation.environment, invocation.arguments)
        self._run = os.urandom(8).hex()
        self._extension = settings.folder / "extensions" / f"{_PREFIX}{self._run}"
        self._entries: dict[str, list[Json]] = {}  # the extension's hooks, by event
        self.credentials = [each for values in settings.dotenvs.values() for each in credentials_in(values)]
        self.if_silent = "Gemini CLI was given no prompt, or its hooks are off and its traffic was not routed."
        # Gemini CLI reads only one spelling of NO_PROXY.
        ignored = {"no_proxy": ""} if "NO_PROXY" in settings.environment else {}
        self._network = Network(with_one_proxy(settings.environment, _PROXY_ORDER) | ignored)
        self.bypasses_proxy = not settings.doubt_about(BYPASS_VARIABLES)
        self.environment = self._network.bypass_for_loopback() if self.bypasses_proxy else {}
        if _is_sandboxed(settings):
            self.hooks = "none: a sandbox cannot reach relay"
            self.hook_obstacle = "Gemini CLI's sandbox cannot reach relay. Run it without one."
            self.leave_alone("Model calls and hooks", "Gemini CLI's sandbox cannot reach relay", "run it without one")
            return
        self._route()
        if self.is_routed:  # the gateway keeps this header to itself
            headers = [settings.environment.get(_HEADERS), f"x-nemo-relay-conversation-id: {self._run}"]
            self.environment[_HEADERS] = ", ".join(filter(None, headers))
        if all(value is False for value in settings.values("hooksConfig", "enabled")):
            self._do_without_hooks("hooksConfig.enabled is false", "Set it to true.")
        elif any(settings.values("security", "allowedExtensions")):
            cause = "security.allowedExtensions does not list the extension that carries them"
            self._do_without_hooks(cause, "Remove that setting.")
        else:
            self._add_hooks()

    def prepare(self, undo: contextlib.ExitStack) -> None:
        try:
            if self._entries:
                _install(self._extension, self._entries, undo)
        except OSError as error:
            if self.invocation.policy.guards_tools:
                cause = f"relay cannot write to {self._extension.parent}: {error.strerror}."
                raise RelayError(f"tool rules do not hold in this run. {cause} Check its permissions.") from None
            self.notices.append(f"Gemini CLI gets no hooks, so only its traffic is recorded: {error}")

    def _route(self) -> None:
        invocation, settings = self.invocation, self._settings
        if invocation.route == OFF:
            return
        if doubt := settings.doubt_about(_SHADOWED):
            self.leave_alone("Model calls", doubt, "export that variable")
        elif invocation.route != BASE_URL:
            # To open a host sends nothing there, so a file that may not be read can name one.
            self.environment |= invocation.proxied(self, self._network, settings.possible(*_URL_VARIABLES))
        elif all(method in _GOOGLE_LOGINS for method in settings.values(*_SIGN_IN)):
            # A Google login calls Code Assist, which has a variable of its own.
            own = settings.environment.get(_CODE_ASSIST) or _CODE_ASSIST_URL
            if invocation.reroutes(self, GEMINI, own, self._network, settings.doubt_about([_CODE_ASSIST])):
                self.environment[_CODE_ASSIST] = invocation.gateway_url
                self.own_client = ""  # no SDK reads that variable
        elif isinstance(sign_in := _keep_sign_in(settings), str):
            self.leave_alone("Model calls", sign_in)
        else:
            self._route_by_base_url(sign_in)

    def _route_by_base_url(self, sign_in: dict[str, str]) -> None:
        settings, variable, dotenvs = self._settings, GEMINI.client_variable, read_dotenvs()
        own, doubt = settings.environment.get(variable), settings.doubt_about([variable])
        if not (own or doubt):
            doubt = shadowed_for_tools(variable, dotenvs, (".env", ".gemini/.env"), only_below=True)
        if self.invocation.reroutes(self, GEMINI, own, self._network, doubt):
            self.environment |= sign_in | {variable: self.invocation.gateway_url}
            # Its tools inherit the variable. Its own User-Agent is another in VS Code, and a custom header can set it.
            custom = re.findall(r"(?i)(?:^|,)\s*user-agent\s*:\s*([^,\s]+)", settings.environment.get(_HEADERS, ""))
            self.own_client = ("GeminiCLI", "CloudCodeVSCode/", *custom)
            self.dotenvs = [*settings.dotenvs.values(), *dotenvs.values()]

    def _do_without_hooks(self, cause: str, mend: str) -> None:
        self.hooks = f"none: {cause}"
        self.hook_obstacle = f"Gemini CLI gets no hooks, since {cause}. {mend}"
        lost = "only its traffic is" if self.is_routed else "nothing is"
        self.notices.append(f"Gemini CLI gets no hooks, so {lost} recorded: {cause}.")

    def _add_hooks(self) -> None:
        invocation, run = self.invocation, self._run
        forwarder = invocation.forwarder("gemini", "--gateway-url", invocation.gateway_url, "--conversation-id", run)
        events = _TURN_EVENTS if self.is_routed else _TURN_EVENTS + _TOOL_EVENTS
        self._entries = {event: [hook_entry(run, f"exec {forwarder}")] for event in events}
        if self.is_routed:
            self._entries |= self._session_reminders(forwarder)
        if invocation.policy.guards_tools:
            self._entries["BeforeTool"] = [hook_entry(run, guard_command(forwarder), GUARD_SECONDS)]
        elif invocation.policy.tool_rules:
            self._entries["BeforeTool"] = [hook_entry(run, f"exec {forwarder}")]
        self.argv = [*invocation.command, *_with_extension(invocation.arguments, self._extension.name)]
        self.environment[RUN_VARIABLE] = run
        if False in self._settings.values("hooksConfig", "enabled"):  # in a folder that it may yet trust
            self.hook_obstacle = "Gemini CLI may get no hooks, since hooksConfig.enabled is false. Set it to true."
        self.hooks = f"an extension, for this run: {self._extension}\n{', '.join(self._entries)}: {forwarder}"

    def _session_reminders(self, forwarder: str) -> dict[str, list[Json]]:
        """Requests join the session that a hook named last, so name it again wherever another may have come between.

        That is after a command, which may have run another Gemini CLI, and before each call if sessions run at once.
        """
        payload = f'{{"hook_event_name": "{SESSION_REMINDER}", "session_id": "%s"}}'
        entry = hook_entry(self._run, f"printf '{payload}' \"$(printenv GEMINI_SESSION_ID)\" | {forwarder}")
        if self._settings.has_option("--acp", "--experimental-acp"):
            return {"BeforeModel": [entry]}
        return {"AfterTool": [entry | {"matcher": "run_shell_command"}]}


def hook_entry(run: str, command: str, seconds: int = 5) -> Json:
    command = f'[ "$(printenv {RUN_VARIABLE})" != {run} ] || {command}'
    return {"hooks": [{"type": "command", "name": _PREFIX + run, "command": command, "timeout": seconds * 1000}]}


def _install(folder: Path, hooks: Json, undo: contextlib.ExitStack) -> None:
    """Write one run's extension, and remove those of runs that were killed."""
    if not folder.parent.exists():
        undo.callback(_remove_if_empty, folder.parent)
    folder.mkdir(mode=0o700, parents=True)
    undo.callback(shutil.rmtree, folder, ignore_errors=True)
    undo.enter_context(claimed_folder(folder, _PREFIX, ".relay-lock"))
    (folder / "hooks").mkdir()
    write_atomically(folder / "hooks/hooks.json", [dumps({"hooks": hooks})])
    write_atomically(folder / "gemini-extension.json", [dumps({"name": folder.name, "version": __version__})])


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()


def _with_extension(arguments: list[str], name: str) -> list[str]:
    """Add our extension to --extensions, with which Gemini CLI loads only those that are named."""
    arguments = list(arguments)
    for span, names in list(option_values(arguments, "--extensions", "-e"))[:1]:
        arguments[span] = ["--extensions", name if names.lower() == "none" else f"{names},{name}"]
    return arguments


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


def _keep_sign_in(settings: GeminiSettings) -> dict[str, str] | str:
    """Return the variables that keep its way of signing in despite a base URL, or else why there are none."""
    chosen = settings.values(*_SIGN_IN)
    if other := next((each for each in chosen if each not in (None, _API_KEY, "gateway")), None):
        return f'it may sign in with "{other}", for which relay cannot be sure of the URL'
    if all(chosen):
        return {}
    for name, method in _SIGN_IN_VARIABLES.items():
        if "true" in settings.possible(name):
            return f'{name} has it sign in with "{method}", for which relay cannot be sure of the URL'
    if settings.environment.get(GEMINI.client_variable):
        return {}
    # With no method chosen, a base URL would itself choose one. The override must have no file to be saved into.
    has_key = bool(settings.possible("GEMINI_API_KEY"))
    if has_key and settings.has_option("--prompt", "-p") and not os.path.exists(settings.folder / "settings.json"):
        return {"GEMINI_CLI_AUTH_OVERRIDE": _API_KEY}
    return "no way to sign in is chosen in its settings yet, and a base URL would choose one"
