"""Defines the command line's root: global options, grouped help, and errors as one line."""

import importlib
import logging
import os
import sys
from typing import Any

import click

from relay import __version__
from relay.util.errors import RelayError
from relay.wrapper.commands.options import following_logs, gateway_options, settings_for
from relay.wrapper.registry import REGISTRY
from relay.wrapper.render import terminal

_SECTIONS: dict[str, dict[str, tuple[str, ...]]] = {  # each command, by the module that defines it
    "Record": {"launch": (*(agent.command for agent in REGISTRY.agents), "run", "demo"), "storage": ("import",)},
    "Look": {
        "reports": ("sessions", "show", "search", "usage", "explain", "ui", "status"),
        "storage": ("tag", "export"),
        "prices": ("prices",),
    },
    "Try again": {"launch": ("replay",), "reports": ("diff",)},
    "Set up": {
        "setup": (
            "config",
            "plugins",
            "trust",
            "install",
            "uninstall",
            "doctor",
            "agents",
            "completions",
            "hook-forward",
        )
    },
    "Tidy": {"storage": ("rm", "prune", "rebuild", "recover")},
}
_MODULES = {name: module for modules in _SECTIONS.values() for module, names in modules.items() for name in names}
_EXAMPLES = {
    "relay import": "Import your agents' past sessions.",
    "relay claude": "Record a Claude Code session.",
    "relay run -- python app.py": "Record any program's model calls.",
    "relay show last": "See what happened.",
    "relay COMMAND --help": "See a command's options.",
}


class _Root(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        name = cmd_name
        if agent := REGISTRY.agents_by_name.get(name):
            from relay.wrapper.commands.launch import shortcut

            return shortcut(agent)
        if name not in _MODULES:
            if ctx.resilient_parsing:
                return None
            from relay.config.files import did_you_mean

            ctx.fail(f'No such command "{name}".{did_you_mean(name, _MODULES)}')
        module = importlib.import_module(f"relay.wrapper.commands.{_MODULES[name]}")
        return next(each for each in vars(module).values() if isinstance(each, click.Command) and each.name == name)

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        """Write the examples and the commands before the options, since most options are only for the daemon."""
        with formatter.section("Examples"):
            formatter.write_dl(list(_EXAMPLES.items()))
        for title, modules in _SECTIONS.items():
            commands = [self.get_command(ctx, name) for names in modules.values() for name in names]
            rows = [(str(each.name).ljust(12), each.get_short_help_str(64)) for each in commands if each]
            with formatter.section(title):
                formatter.write_dl(rows)
        click.Command.format_options(self, ctx, formatter)

    def _invoke_again(self, ctx: click.Context) -> Any:
        if _MODULES.get(ctx.invoked_subcommand or "") in (None, "launch"):  # an agent must not run twice unasked
            raise RelayError("the store can be used now. Run the command again.")
        with self.make_context(ctx.info_name, sys.argv[1:]) as again:
            return super().invoke(again)

    def invoke(self, ctx: click.Context) -> Any:
        """Run the command. If it meets damage in the store, repair the store and run the command once more."""
        import sqlite3

        try:
            try:
                return super().invoke(ctx)
            except sqlite3.Error as error:
                from relay.wrapper.store import repair_after

                repair_after(error)
            return self._invoke_again(ctx)
        except BrokenPipeError:
            raise
        except RelayError as error:
            message = str(error)
        except OSError as error:
            message = f"{error.filename or 'a file'}: {error.strerror or error}. Check its permissions, and the disk."
        except sqlite3.Error as error:
            from relay.store.location import advice_for, store_path

            message = f"cannot use the store: {error}.{advice_for(store_path()) or ' Run relay doctor.'}"
        terminal.fail(message)
        raise click.exceptions.Exit(1)


@click.group(cls=_Root, invoke_without_command=True, context_settings={"help_option_names": ["-h", "--help"]})
@click.option(
    "--bind", metavar="HOST:PORT", help="With no command: run as a daemon that records what is sent to this address."
)
@gateway_options
@click.option("--max-hook-payload-bytes", metavar="N", help="The largest hook payload to accept.")
@click.option("--max-passthrough-body-bytes", metavar="N", help="The largest request to forward.")
@click.option("--allow-remote", is_flag=True, help="Allow --bind beyond loopback; needs NEMO_RELAY_GATEWAY_TOKEN.")
@click.option(
    "--log-level",
    type=click.Choice(["debug", "info", "warning", "error"], case_sensitive=False),
    default="info",
    envvar="NEMO_RELAY_LOG_LEVEL",
    help="How much relay prints on stderr.",
)
@click.version_option(__version__, "-V", "--version", prog_name="relay", message="%(prog)s %(version)s")
@click.pass_context
def cli(ctx: click.Context, /, log_level: str, allow_remote: bool, **options: str | None) -> None:
    """A local flight recorder for coding agents."""
    logging.getLogger().addHandler(terminal.LOG)  # libraries' messages too, so that none lands on an agent's screen
    logging.getLogger("relay").setLevel(log_level.upper())
    if ctx.invoked_subcommand:
        return
    variables = ("GATEWAY_BIND", *(provider.key.upper() for provider in REGISTRY.providers))
    is_flagged = any(value is not None for value in options.values())
    if not (is_flagged or allow_remote or any(os.environ.get(f"NEMO_RELAY_{name}") for name in variables)):
        click.echo(ctx.get_help())
        return
    from relay.wrapper.run.daemon import serve

    settings, bind = settings_for(), options["bind"] or os.environ.get("NEMO_RELAY_GATEWAY_BIND")
    serve(settings, bind, following_logs(settings), allow_remote=allow_remote)
