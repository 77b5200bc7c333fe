"""Installs the hourly import: a systemd user timer, a launchd agent, or else a line for the user's crontab."""

import os
import plistlib
import shlex
import shutil
import subprocess
from abc import ABC, abstractmethod
from pathlib import Path

import click

from relay.config.settings import Settings
from relay.sources.survey import follow, usual_homes
from relay.store import log_homes
from relay.store.location import import_lock, store_path
from relay.util.errors import RelayError
from relay.util.files import make_folder, write_atomically
from relay.wrapper import following
from relay.wrapper.registry import REGISTRY
from relay.wrapper.render import terminal
from relay.wrapper.run.preflight import relay_command
from relay.wrapper.store import open_store

_UNIT = "relay-sync"
_LABEL = "trajectory-relay.sync"
_LONGEST_SECONDS = 60


class Manager(ABC):
    """A service manager, with what it needs to run the sync."""

    title: str

    @abstractmethod
    def is_usable(self) -> bool: ...

    @abstractmethod
    def files(self, command: list[str], environment: dict[str, str]) -> dict[Path, str]: ...

    @abstractmethod
    def starting(self) -> list[list[str]]: ...

    @abstractmethod
    def stopping(self) -> list[str]: ...

    def paths(self) -> list[Path]:
        return list(self.files([], {}))

    def is_installed(self) -> bool:
        return any(map(Path.exists, self.paths()))


class Systemd(Manager):
    title = "a systemd user timer"

    def is_usable(self) -> bool:
        return not _fault_of(["systemctl", "--user", "show-environment"])  # A container or `su` has no user's bus.

    def files(self, command: list[str], environment: dict[str, str]) -> dict[Path, str]:
        folder = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "systemd/user"
        # systemd expands variables in the arguments, but not in the program's own path.
        words = [*command[:1], *(word.replace("$", "$$") for word in command[1:])]
        service = [
            "[Unit]",
            "Description=Import coding agents' logs into relay",
            "",
            "[Service]",
            "Type=oneshot",
            *(f"Environment={_quoted(f'{name}={value}')}" for name, value in environment.items()),
            f"ExecStart={' '.join(map(_quoted, words))}",
            "Nice=10",
        ]
        timer = [
            "[Unit]",
            "Description=Import coding agents' logs into relay each hour",
            "",
            "[Timer]",
            "OnCalendar=hourly",
            "Persistent=true",
            "",
            "[Install]",
            "WantedBy=timers.target",
        ]
        units = {"service": service, "timer": timer}
        return {folder / f"{_UNIT}.{kind}": "\n".join([*lines, ""]) for kind, lines in units.items()}

    def starting(self) -> list[list[str]]:
        return [["systemctl", "--user", "daemon-reload"], ["systemctl", "--user", "enable", "--now", f"{_UNIT}.timer"]]

    def stopping(self) -> list[str]:
        return ["systemctl", "--user", "disable", "--now", f"{_UNIT}.timer"]


class Launchd(Manager):
    title = "a launchd agent"

    def is_usable(self) -> bool:
        return bool(shutil.which("launchctl"))

    def files(self, command: list[str], environment: dict[str, str]) -> dict[Path, str]:
        agent = {
            "Label": _LABEL,
            "ProgramArguments": command,
            "EnvironmentVariables": environment,
            "RunAtLoad": True,
            "StartCalendarInterval": {"Minute": 0},  # Unlike StartInterval, this makes up for a run missed in sleep.
            "LimitLoadToSessionType": ["Aqua", "Background"],
            "ProcessType": "Background",
            "StandardErrorPath": str(store_path().with_name("sync.log")),
        }
        return {Path.home() / f"Library/LaunchAgents/{_LABEL}.plist": plistlib.dumps(agent).decode()}

    def starting(self) -> list[list[str]]:
        return [["launchctl", "bootstrap", self._domain(), str(self.paths()[0])]]

    def stopping(self) -> list[str]:
        return ["launchctl", "bootout", f"{self._domain()}/{_LABEL}"]

    def _domain(self) -> str:
        """A user who is only logged in over SSH has no gui domain."""
        gui = f"gui/{os.getuid()}"
        return f"user/{os.getuid()}" if _fault_of(["launchctl", "print", gui]) else gui


_MANAGERS = (Launchd(), Systemd())


def installed() -> Manager | None:
    return next((manager for manager in _MANAGERS if manager.is_installed()), None)


def install(settings: Settings, config: Path | None, *, dry_run: bool) -> None:
    command = [*relay_command(), *(["--config", str(config.expanduser().absolute())] if config else [])]
    command += ["--log-level", "warning", "import", "--catch-up"]
    # No service gets the shell's environment. The store itself remembers where the logs are.
    environment = {"NEMO_RELAY_DATA_DIR": str(store_path().parent)}
    environment |= {name: value for name in ["XDG_CONFIG_HOME"] if (value := os.environ.get(name))}
    if not (text := " ".join([*command, *environment.values()])).isprintable():
        raise RelayError(f"a path holds a character that no service's file can: {text!r}. Rename that folder.")
    manager = next((each for each in _MANAGERS if each.is_usable()), None)
    if not dry_run:
        _follow_unless_chosen(settings)
    if not manager:
        terminal.say("found neither launchd nor a systemd user session. Add this line with crontab -e:")
        click.echo(_crontab_line(command, environment))
        return
    files, steps = manager.files(command, environment), manager.starting()
    if dry_run:
        for path, text in files.items():
            click.echo(f"{terminal.paint(str(path), bold=True)}\n{text}")
        terminal.say(*(f"would run: {shlex.join(step)}" for step in steps), "this was a dry run; nothing was written.")
        return
    if manager.is_installed():
        _fault_of(manager.stopping())  # launchd refuses a label that is loaded.
    for path, text in files.items():
        make_folder(path.parent)
        write_atomically(path, [text.encode()])
    for step in steps:
        if fault := _fault_of(step):
            _delete(manager)  # Or doctor would take the sync to be running.
            line = _crontab_line(command, environment)
            raise RelayError(f"{shlex.join(step)} failed: {fault}. Try again, or add this with crontab -e: {line}")
    terminal.say(f"installed {manager.title}, which imports the followed logs each hour.")


def uninstall(*, dry_run: bool) -> None:
    if not (manager := installed()):
        terminal.say("no sync is installed. If you added a line to your crontab, remove it with: crontab -e")
    elif dry_run:
        terminal.say(f"would run: {shlex.join(manager.stopping())}")
        terminal.say(*(f"would delete {path}" for path in manager.paths()), "this was a dry run; nothing was changed.")
    else:
        if fault := _fault_of(step := manager.stopping()):
            terminal.warn(f"{shlex.join(step)} failed: {fault}. The sync may go on until you log out.")
        _delete(manager)
        terminal.say(f"removed {manager.title}.")


def _follow_unless_chosen(settings: Settings) -> None:
    """To ask for a sync is to agree to following. An earlier import's choice of agents and times stays."""
    database = open_store()
    if log_homes.followed(database):
        return
    homes = list(usual_homes(database, REGISTRY.agents, os.environ))
    with database.transaction():
        for home in homes:
            follow(database, home, 0, following.config_files_of(settings))
    import_lock(database.path).touch(0o600)  # A running page or daemon waits for this file.
    if settings.follows_logs:
        titles = dict.fromkeys(REGISTRY.agents_by_name[home.agent].title for home in homes)
        terminal.say(following.announcement(list(titles)))


def _delete(manager: Manager) -> None:
    for path in manager.paths():
        path.unlink(missing_ok=True)


def _crontab_line(command: list[str], environment: dict[str, str]) -> str:
    variables = [f"{name}={shlex.quote(value)}" for name, value in environment.items()]
    return f"0 * * * * {' '.join(variables)} {shlex.join(command)}".replace("%", "\\%")


def _quoted(word: str) -> str:
    escaped = word.replace("\\", "\\\\").replace('"', '\\"').replace("%", "%%")
    return f'"{escaped}"'


def _fault_of(command: list[str]) -> str:
    """Run a service manager's command. Return why it failed, or "" if it did not."""
    try:
        done = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL, timeout=_LONGEST_SECONDS)
    except (OSError, subprocess.TimeoutExpired) as error:
        return str(error)
    complaint = terminal.one_line(done.stderr.decode(errors="replace"), 300).removesuffix(".")
    return (complaint or f"exit code {done.returncode}") if done.returncode else ""
