"""Gets hooks and routing into Claude Code for one run, through `--settings`. Checked against Claude Code 2.1.358.

A background session saves the path that `--settings` named, and reads that file each time that it starts again. It
fails if the file is gone. Its process may come from a service that was started earlier, with none of our variables.
"""

import contextlib
import json
import os
import re
from pathlib import Path
from typing import NamedTuple

from relay.apis.providers import ANTHROPIC
from relay.hooks.claude import settings as claude
from relay.hooks.claude.places import config_folder
from relay.hooks.common.conventions import is_on
from relay.hooks.common.launcher import GUARD_SECONDS, AgentPlan, guard_command, overriding_variable, with_one_proxy
from relay.hooks.common.settings import last_value, option_values, read_dotenvs, read_settings, shadowed_for_tools
from relay.masking.known_secrets import credentials_in
from relay.net.outbound import BASE_URL, BYPASS_VARIABLES, PROXY, ClientCertificate, Network
from relay.spec.launch import Invocation
from relay.util.errors import RelayError
from relay.util.files import data_folder, decode_text, make_folder, write_atomically
from relay.util.jsonio import Json, obj, objects, string
from relay.util.locks import is_held_in_locked_folder, locked_file, locked_folder

EVENTS = (
    "SessionStart",
    "SessionEnd",
    "UserPromptSubmit",
    "PreToolUse",
    "PostToolUse",
    "PostToolUseFailure",
    "PostToolBatch",
    "PermissionRequest",
    "Notification",
    "SubagentStart",
    "SubagentStop",
    "Stop",
    "StopFailure",
    "PreCompact",
    "PostCompact",
)
_BASE_URL = ANTHROPIC.client_variable
_PROXY_ORDER = ("https_proxy", "HTTPS_PROXY", "http_proxy", "HTTP_PROXY")  # it knows no ALL_PROXY
# Claude Code switches these off under any other URL.
_ON_AT_DEFAULT_URL = {
    "ENABLE_TOOL_SEARCH": "true",
    "CLAUDE_CODE_GATEWAY_HINT_HEADERS": "1",
    "CLAUDE_CODE_ENABLE_FINE_GRAINED_TOOL_STREAMING": "1",
}


def own_folder() -> Path:
    return data_folder() / "claude-code"


class ClaudePlan(AgentPlan):
    def __init__(self, invocation: Invocation) -> None:
        super().__init__(invocation, ANTHROPIC.name)
        arguments = list(invocation.arguments)
        given, folder = _take_settings(arguments)  # only the last --settings counts, so ours must hold the user's
        path = folder / f".relay-{os.urandom(6).hex()}.json"
        self._file = _SettingsFile(path, config_folder(invocation.environment).absolute(), given)
        self.argv = [*invocation.command, "--settings", str(path), *arguments]
        self.clients_need_files = True
        self.outlives_launch = "--bg" in arguments or "--background" in arguments
        if not self.outlives_launch:
            self.if_silent = "Claude Code opened no session, or its hooks are off and its traffic was not routed."

        self._settings = settings = claude.ClaudeSettings(invocation.environment, invocation.arguments, given)
        needs_own_url = ""
        if claude.has_default_url(settings.environment) and not claude.cloud_variable(settings.environment):
            needs_own_url = self._lost_at_another_url()
            settings.add_fetched()
        effective = settings.environment
        self.credentials = credentials_in(effective)
        self.model = (last_value(arguments, "--model") or effective.get("ANTHROPIC_MODEL", "")).removesuffix("[1m]")
        self._route(effective, needs_own_url)
        if not effective.get("ANTHROPIC_API_KEY"):  # a new key would have to be approved, and a token need not
            self.environment |= invocation.stand_in_keys("ANTHROPIC_AUTH_TOKEN")

        if switch := _switch_of_hooks(settings, arguments):
            self.notices.append("Claude Code's hooks are switched off, so only its traffic is recorded.")
            self.hook_obstacle = f"{switch} switches Claude Code's hooks off. Remove it."
        ours = _hooks(invocation, use_http=not any("allowedHttpHookUrls" in layer for layer in settings.layers))
        self.hooks = "\n".join(f"{event}: {json.dumps(hook)}" for event, hook in ours.items())
        theirs = obj(given.get("hooks"))
        hooks = theirs | {event: [*objects(theirs.get(event)), {"hooks": [hook]}] for event, hook in ours.items()}
        self._content = given | {"env": obj(given.get("env")) | self.environment, "hooks": hooks}

    def prepare(self, undo: contextlib.ExitStack) -> None:
        file = self._file
        with contextlib.suppress(OSError):  # the run itself can do without a lease
            make_folder(own_folder())
            with locked_folder(own_folder()):
                _clean_up_after_dead_runs()
                write_atomically(file.lease, [json.dumps(file._asdict(), default=str).encode()])
                lock = undo.enter_context(locked_file(file.lease))
                os.fsync(lock.fileno())
                self.locks.append(lock)
        make_folder(file.path.parent)
        write_atomically(file.path, [json.dumps(self._content).encode()])
        undo.callback(file.clean_up)

    def has_detached_clients(self) -> bool:
        """Tell whether a background session that was started with our settings file is running."""
        import psutil

        workers = obj(read_settings(self._file.claude_folder / "daemon/roster.json").get("workers")).values()
        pids = [obj(worker).get("pid") for worker in workers if self._file.path.name in json.dumps(worker)]
        return any(isinstance(pid, int) and psutil.pid_exists(pid) for pid in pids)

    def _lost_at_another_url(self) -> str:
        """Name what this run would lose at any URL but Anthropic's, or return ""."""
        if self._is_managed():
            return "your organisation's managed settings"
        flags = {argument.partition("=")[0] for argument in self.invocation.arguments}
        return "Remote Control" if flags & {"--remote-control", "--rc"} else ""

    def _is_managed(self) -> bool:
        """Tell whether the login may have managed settings. Where no file shows that, Claude Code is made to ask."""
        invocation, settings = self.invocation, self._settings
        has_a_choice = invocation.route == BASE_URL and invocation.will_run and not invocation.replay
        if claude.goes_to_anthropic(invocation, settings.environment) and has_a_choice and settings.hides_its_plan():
            # A project's variables are left out, since the user may not have trusted its folder yet.
            variables = {**invocation.environment, **claude.variables_in([self._file.own])}
            if not claude.fetch_managed_settings(invocation.command, variables):
                return True
        return settings.may_be_managed()

    def _route(self, effective: dict[str, str], needs_own_url: str) -> None:
        invocation, network = self.invocation, _network_of(effective)
        managed = claude.variables_in(self._settings.managed)
        self.environment = network.bypass_for_loopback()
        if invocation.route == PROXY and (fixed := overriding_variable(managed, "NODE_EXTRA_CA_CERTS")):
            self.leave_alone("Model calls", f"managed settings fix {fixed}", "try --route base-url")
        elif invocation.route == PROXY:
            urls = [value for name, value in effective.items() if re.fullmatch(r"ANTHROPIC_\w*BASE_URL", name)]
            self.environment = invocation.proxied(self, network, urls)
        elif invocation.route != BASE_URL:
            return
        elif obstacle := _obstacle(effective, managed):
            self.leave_alone("Model calls", obstacle)
        elif needs_own_url and not (ANTHROPIC.key in invocation.flagged or invocation.replay):
            self.note_unrouted(
                f"Claude Code keeps its own URL, since another would switch off {needs_own_url}. Its calls are "
                "recorded from hooks and logs. To record the traffic too, pass --route proxy."
            )
        elif invocation.reroutes(self, ANTHROPIC, effective.get(_BASE_URL), network, _doubt(effective)):
            self.environment[_BASE_URL] = invocation.gateway_url
            if claude.has_default_url(effective):
                self.environment |= {name: on for name, on in _ON_AT_DEFAULT_URL.items() if name not in effective}
            if needs_own_url:
                self.notices.append(f"relay's base URL switches off {needs_own_url} in this run.")
            self.own_client = claude.USER_AGENT  # its tools inherit the variable
            dotenvs = read_dotenvs()
            self.dotenvs = list(dotenvs.values())
            if _BASE_URL not in effective and (shadowed := shadowed_for_tools(_BASE_URL, dotenvs)):
                self.notices.append(f"{shadowed}. relay refuses their calls, unless you pass --route proxy.")


class _SettingsFile(NamedTuple):
    """The file that gives one run's hooks and URL to Claude Code.

    Its lease holds these fields, and is locked while the run lives. So a later run can clean up after a power cut.
    """

    path: Path
    claude_folder: Path
    own: Json  # what the user gave with --settings

    @property
    def lease(self) -> Path:
        return own_folder() / f"{self.path.stem.lstrip('.')}.lease"

    def clean_up(self) -> None:
        """Leave a stopped background session with what it would have had without relay."""
        if any(map(self._is_named_in, self.claude_folder.glob("jobs/*/state.json"))):
            write_atomically(self.path, [json.dumps(self.own).encode()])
        else:
            self.path.unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            self.lease.unlink()

    def _is_named_in(self, job: Path) -> bool:
        with contextlib.suppress(OSError):
            return self.path.name.encode() in job.read_bytes()
        return False


def _clean_up_after_dead_runs() -> None:
    for lease in own_folder().glob("*.lease"):
        if is_held_in_locked_folder(lease):
            continue
        about = read_settings(lease)
        with contextlib.suppress(OSError):  # its disk may be back for the next run
            if path := string(about.get("path")):
                _SettingsFile(Path(path), Path(string(about.get("claude_folder"))), obj(about.get("own"))).clean_up()
            lease.unlink(missing_ok=True)


def _take_settings(arguments: list[str]) -> tuple[Json, Path]:
    """Remove --settings from the arguments. Return what it gave, and the folder for our copy of that."""
    given = last_value(arguments, "--settings") or "{}"
    for span, _ in reversed(list(option_values(arguments, "--settings"))):
        del arguments[span]
    file = None if given.lstrip().startswith("{") else Path(given)
    try:
        settings = obj(json.loads(decode_text(file.read_bytes()) if file else given))
    except (OSError, ValueError) as error:
        raise RelayError(f"cannot read --settings {file or 'as JSON'}: {error}. Fix it, and try again.") from None
    # Permission rules are relative to the file's folder, so the copy goes beside the user's file.
    if file and os.access(folder := file.absolute().parent, os.W_OK):
        return settings, folder
    return settings, own_folder()


def _switch_of_hooks(settings: claude.ClaudeSettings, arguments: list[str]) -> str:
    """Return the setting, flag or variable that switches hooks off, if any does."""
    layers, environment = settings.layers, settings.environment
    keys = [key for key in ("disableAllHooks", "allowManagedHooksOnly") if any(each.get(key) for each in layers)]
    flags = [flag for flag in ("--bare", "--safe-mode") if flag in arguments]
    variables = [name for name in ("CLAUDE_CODE_SIMPLE", "CLAUDE_CODE_SAFE_MODE") if is_on(environment, name)]
    return next(iter([*keys, *flags, *variables]), "")


def _hooks(invocation: Invocation, *, use_http: bool) -> dict[str, Json]:
    forwarder = invocation.forwarder("claude", "--gateway-url", invocation.gateway_url)
    command = {"type": "command", "command": forwarder, "timeout": 5}
    http = {"type": "http", "url": f"{invocation.gateway_url}/hooks/claude-code", "timeout": 5}
    # HTTP hooks spare a process, but do not fire for SessionStart.
    hooks = dict.fromkeys(EVENTS, http if use_http else command) | {"SessionStart": command}
    if invocation.policy.guards_tools:  # an HTTP hook that fails lets its tool run
        hooks["PreToolUse"] = command | {"command": guard_command(forwarder), "timeout": GUARD_SECONDS}
    return hooks


def _network_of(environment: dict[str, str]) -> Network:
    file, key, passphrase = (environment.get(f"CLAUDE_CODE_CLIENT_{end}") for end in ("CERT", "KEY", "KEY_PASSPHRASE"))
    own = ClientCertificate(file, key, passphrase) if file else None
    return Network(with_one_proxy(environment, _PROXY_ORDER), client_certificate=own, of_tools=Network(environment))


def _doubt(environment: dict[str, str]) -> str:
    skips_checks = environment.get("NODE_TLS_REJECT_UNAUTHORIZED") == "0"
    if skips_checks and environment.get(_BASE_URL, "").startswith("https:"):
        return "NODE_TLS_REJECT_UNAUTHORIZED lets Claude Code take a certificate that relay would refuse"
    return ""


def _obstacle(environment: dict[str, str], managed: dict[str, str]) -> str:
    """Return why Claude Code cannot be given our URL, or "" if it can."""
    if name := claude.cloud_variable(environment):
        return f"{name} sends them to a provider that takes no base URL from relay"
    if environment.get("ANTHROPIC_UNIX_SOCKET"):
        return "ANTHROPIC_UNIX_SOCKET sends them to a socket"
    has_proxy = any(map(environment.get, _PROXY_ORDER))
    if has_proxy and managed.keys() & set(BYPASS_VARIABLES) and not Network(managed).bypasses_loopback:
        return "managed settings would send calls to relay through your proxy"
    return "managed settings fix Claude Code's base URL" if _BASE_URL in managed else ""
