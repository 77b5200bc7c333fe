"""Gets hooks and routing into Claude Code for one run, through `--settings`. Checked against Claude Code 2.1.358.

A background session saves the path that `--settings` named, and reads that file each time that it starts again. It
fails if the file is gone. Its process may come from a service that was started earlier, with none of our variables.
"""

import contextlib
import json
import os
import re
from functools import partial
from pathlib import Path
from typing import BinaryIO

from relay.apis.providers import ANTHROPIC
from relay.hooks.claude.settings import (
    USER_AGENT,
    UserFiles,
    cloud_variable,
    config_folder,
    fetch_managed_settings,
    has_default_url,
    managed_settings,
    network_of,
    speaks_to_anthropic,
    variables_in,
)
from relay.hooks.common.arguments import GUARD_SECONDS, guard_command, last_value, option_values
from relay.hooks.common.conventions import is_on
from relay.hooks.common.settings import read_dotenvs, shadowed_for_tools
from relay.masking.known_secrets import credentials_in
from relay.net.outbound import BASE_URL, BYPASS_VARIABLES, OFF, PROXY, PROXY_VARIABLES, Network
from relay.spec.launch import Invocation, Plan
from relay.util.errors import RelayError
from relay.util.files import data_folder, decode_text, make_folder, write_atomically
from relay.util.jsonio import Json, obj, objects, parse_object, string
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
# Claude Code switches these off under any other URL.
_ON_AT_DEFAULT_URL = {
    "ENABLE_TOOL_SEARCH": "true",
    "CLAUDE_CODE_GATEWAY_HINT_HEADERS": "1",
    "CLAUDE_CODE_ENABLE_FINE_GRAINED_TOOL_STREAMING": "1",
}


def own_folder() -> Path:
    return data_folder() / "claude-code"


class SettingsFile:
    """The file that gives one run's hooks and URL to Claude Code.

    Its lease says how to clean up, and is locked while the run lives. So a later run can clean up after a power cut.
    """

    def __init__(self, path: Path, claude_folder: Path, own: Json) -> None:
        """`own` is what the user gave with `--settings`."""
        self._path = path
        self._claude_folder = claude_folder
        self._own = own
        self._lease = own_folder() / f"{path.stem.lstrip('.')}.lease"
        self.locks: list[BinaryIO] = []

    def write(self, settings: Json, undo: contextlib.ExitStack) -> None:
        with contextlib.suppress(OSError):  # the run itself can do without a lease
            make_folder(own_folder())
            with locked_folder(own_folder()):
                _clean_up_after_dead_runs()
                self._take_lease(undo)
        make_folder(self._path.parent)
        write_atomically(self._path, [json.dumps(settings).encode()])
        undo.callback(self.clean_up)

    def _take_lease(self, stack: contextlib.ExitStack) -> None:
        about = {"path": str(self._path), "claude_folder": str(self._claude_folder.absolute()), "own": self._own}
        write_atomically(self._lease, [json.dumps(about).encode()])
        lock = stack.enter_context(locked_file(self._lease))
        os.fsync(lock.fileno())
        self.locks.append(lock)

    def is_in_use(self) -> bool:
        """Tell whether a background session that was started with this file is running."""
        import psutil

        roster = parse_object(_bytes_of(self._claude_folder / "daemon/roster.json")) or {}
        workers = map(obj, obj(roster.get("workers")).values())
        pids = [worker.get("pid") for worker in workers if self._path.name in json.dumps(worker)]
        return any(isinstance(pid, int) and psutil.pid_exists(pid) for pid in pids)

    def clean_up(self) -> None:
        """Leave a stopped background session with what it would have had without relay."""
        jobs = self._claude_folder.glob("jobs/*/state.json")
        if any(self._path.name.encode() in _bytes_of(job) for job in jobs):
            write_atomically(self._path, [json.dumps(self._own).encode()])
        else:
            self._path.unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            self._lease.unlink()


def _clean_up_after_dead_runs() -> None:
    for lease in own_folder().glob("*.lease"):
        if is_held_in_locked_folder(lease):
            continue
        about = parse_object(_bytes_of(lease)) or {}
        with contextlib.suppress(OSError):  # its disk may be back for the next run
            if path := string(about.get("path")):
                SettingsFile(Path(path), Path(string(about.get("claude_folder"))), obj(about.get("own"))).clean_up()
            lease.unlink(missing_ok=True)


def _bytes_of(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError:
        return b""


def plan(invocation: Invocation) -> Plan:
    arguments = list(invocation.arguments)
    given = last_value(arguments, "--settings")  # only the last one counts, so ours must hold the user's
    for span, _ in reversed(list(option_values(arguments, "--settings"))):
        del arguments[span]
    given_file = Path(given) if given and not given.lstrip().startswith("{") else None
    own = _given_settings(given, given_file)
    folder = config_folder(invocation.environment)
    files = UserFiles()
    layers = [*files.saved(invocation.environment, invocation.arguments), own]
    managed = list(managed_settings())
    before_the_fetch = {**invocation.environment, **variables_in([*layers, *managed])}
    needs_own_url = ""
    if speaks_to_anthropic(before_the_fetch):
        is_managed = _is_managed(invocation, files, before_the_fetch, own)
        needs_own_url = "your organisation's managed settings" if is_managed else _remote_control(invocation)
        managed.append(files.fetched(folder))
    layers += managed
    effective = {**invocation.environment, **variables_in(layers)}
    result = Plan([], invocation.upstream, only_provider=ANTHROPIC.name, credentials=credentials_in(effective))
    named = last_value(arguments, "--model") or effective.get("ANTHROPIC_MODEL", "")
    result.model = named.removesuffix("[1m]")
    variables = _routing(invocation, effective, variables_in(managed), needs_own_url, result)
    if not effective.get("ANTHROPIC_API_KEY"):  # a new key would have to be approved, and a token need not
        variables |= invocation.stand_in_keys("ANTHROPIC_AUTH_TOKEN")
    if switch := _switch_of_hooks(layers, arguments, effective):
        result.notices.append("Claude Code's hooks are switched off, so only its traffic is recorded.")
        result.hook_obstacle = f"{switch} switches Claude Code's hooks off. Remove it."
    else:
        result.can_deny_tools = True
    ours = _hooks(invocation, use_http=not any("allowedHttpHookUrls" in layer for layer in layers))
    hooks = obj(own.get("hooks")) | {event: [*objects(obj(own.get("hooks")).get(event)), ours[event]] for event in ours}
    path = _folder_for_settings(given_file) / f".relay-{os.urandom(6).hex()}.json"
    file = SettingsFile(path, folder, own)
    result.prepare = partial(file.write, own | {"env": obj(own.get("env")) | variables, "hooks": hooks})
    result.locks, result.has_detached_clients, result.clients_need_files = file.locks, file.is_in_use, True
    result.outlives_launch = not {"--bg", "--background"}.isdisjoint(arguments)
    result.argv = [*invocation.command, "--settings", str(path), *arguments]
    result.environment = variables
    result.hooks = "\n".join(f"{event}: {json.dumps(entry['hooks'][0])}" for event, entry in ours.items())
    if not result.outlives_launch:
        result.if_silent = "Claude Code opened no session, or its hooks are off and its traffic was not routed."
    return result


def _folder_for_settings(given_file: Path | None) -> Path:
    """Permission rules are relative to the file's folder, so a copy of the user's goes beside it."""
    if given_file and os.access(folder := given_file.absolute().parent, os.W_OK):
        return folder
    return own_folder()


def _switch_of_hooks(layers: list[Json], arguments: list[str], environment: dict[str, str]) -> str:
    """Return the setting, flag or variable that switches hooks off, if any does."""
    settings = [key for key in ("disableAllHooks", "allowManagedHooksOnly") if any(each.get(key) for each in layers)]
    flags = [flag for flag in ("--bare", "--safe-mode") if flag in arguments]
    variables = [name for name in ("CLAUDE_CODE_SIMPLE", "CLAUDE_CODE_SAFE_MODE") if is_on(environment, name)]
    return next(iter([*settings, *flags, *variables]), "")


def _hooks(invocation: Invocation, *, use_http: bool) -> dict[str, Json]:
    forwarder = invocation.forwarder("claude", "--gateway-url", invocation.gateway_url)
    command = {"type": "command", "command": forwarder, "timeout": 5}
    http = {"type": "http", "url": f"{invocation.gateway_url}/hooks/claude-code", "timeout": 5}
    # HTTP hooks spare a process, but do not fire for SessionStart.
    hooks = dict.fromkeys(EVENTS, http if use_http else command) | {"SessionStart": command}
    if invocation.policy.guards_tools:  # an HTTP hook that fails lets its tool run
        hooks["PreToolUse"] = command | {"command": guard_command(forwarder), "timeout": GUARD_SECONDS}
    return {event: {"hooks": [hook]} for event, hook in hooks.items()}


def _routing(
    invocation: Invocation, effective: dict[str, str], managed: dict[str, str], needs_own_url: str, result: Plan
) -> dict[str, str]:
    """Return the variables that route the calls. `needs_own_url` names what this run would lose at another URL."""
    network = network_of(effective)
    variables = network.bypass_for_loopback()
    if invocation.route == PROXY:
        if fixed := [name for name in (*PROXY_VARIABLES[:2], "NODE_EXTRA_CA_CERTS") if name in managed]:
            result.leave_alone("Model calls", f"managed settings fix {fixed[0]}", "try --route base-url")
            return variables
        urls = [value for name, value in effective.items() if re.fullmatch(r"ANTHROPIC_\w*BASE_URL", name)]
        return invocation.proxied(result, network, urls)
    if invocation.route == OFF:
        return variables
    if obstacle := _obstacle(effective, managed):
        result.leave_alone("Model calls", obstacle, "pass --route proxy")
    elif needs_own_url and not (ANTHROPIC.key in invocation.flagged or invocation.replay):
        result.notices.append(
            f"Claude Code keeps its own URL, since another would switch off {needs_own_url}. Its calls are recorded "
            "from hooks and logs. To record the traffic too, pass --route proxy."
        )
        result.left_alone.append(result.notices[-1])
    elif invocation.reroutes(result, ANTHROPIC, effective.get(_BASE_URL), network, _doubt(effective)):
        variables[_BASE_URL] = invocation.gateway_url
        if needs_own_url:
            result.notices.append(f"relay's base URL switches off {needs_own_url} in this run.")
        result.own_client = USER_AGENT
        dotenvs = read_dotenvs()
        result.dotenvs = list(dotenvs.values())
        if _BASE_URL not in effective and (shadowed := shadowed_for_tools(_BASE_URL, dotenvs)):
            result.notices.append(f"{shadowed}. relay refuses their calls, unless you pass --route proxy.")
        if has_default_url(effective):
            variables |= {name: value for name, value in _ON_AT_DEFAULT_URL.items() if name not in effective}
    return variables


def _is_managed(invocation: Invocation, files: UserFiles, environment: dict[str, str], own: Json) -> bool:
    """Tell whether the login may have managed settings. Where no file shows that, Claude Code is made to ask."""
    # A key that relay is to send to another upstream must not go to Anthropic.
    upstream = invocation.chained(ANTHROPIC, environment.get(_BASE_URL)) or ANTHROPIC.default_url
    goes_to_anthropic = upstream.rstrip("/") == ANTHROPIC.default_url
    has_a_choice = invocation.route == BASE_URL and invocation.will_run and not invocation.replay
    if goes_to_anthropic and has_a_choice and files.hides_its_plan(environment):
        # A project's variables are left out, since the user may not have trusted its folder yet.
        variables = {**invocation.environment, **variables_in([own])}
        if not fetch_managed_settings(invocation.command, variables):
            return True
    return files.may_be_managed(environment)


def _remote_control(invocation: Invocation) -> str:
    flags = {argument.partition("=")[0] for argument in invocation.arguments}
    return "Remote Control" if flags & {"--remote-control", "--rc"} else ""


def _doubt(environment: dict[str, str]) -> str:
    skips_checks = environment.get("NODE_TLS_REJECT_UNAUTHORIZED") == "0"
    if skips_checks and environment.get(_BASE_URL, "").startswith("https:"):
        return "NODE_TLS_REJECT_UNAUTHORIZED lets Claude Code take a certificate that relay would refuse"
    return ""


def _obstacle(environment: dict[str, str], managed: dict[str, str]) -> str:
    if name := cloud_variable(environment):
        return f"{name} sends them to a provider that takes no base URL from relay"
    if environment.get("ANTHROPIC_UNIX_SOCKET"):
        return "ANTHROPIC_UNIX_SOCKET sends them to a socket"
    has_proxy = any(map(environment.get, PROXY_VARIABLES[:4]))
    if has_proxy and managed.keys() & set(BYPASS_VARIABLES) and not Network(managed).bypasses_loopback:
        return "managed settings would send calls to relay through your proxy"
    return "managed settings fix Claude Code's base URL" if _BASE_URL in managed else ""


def _given_settings(given: str | None, file: Path | None) -> Json:
    try:
        settings = json.loads(decode_text(file.read_bytes()) if file else given or "{}")
    except (OSError, ValueError) as error:
        raise RelayError(f"cannot read --settings {file or 'as JSON'}: {error}. Fix it, and try again.") from None
    return obj(settings)
