"""Plans a wrapped run from its settings and flags, refuses one that cannot work, and carries out the rest."""

import contextlib
import logging
import os
import shlex
import shutil
import socket
import sys
import tempfile
from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import click

from relay.config.settings import Settings
from relay.gateway.upstreams import KeyCheck, Upstreams
from relay.net.addresses import is_loopback, listen, url_of
from relay.net.guard import RUN_TOKEN_PREFIX, TOKEN_VARIABLE
from relay.net.outbound import PROXY, USER, Network
from relay.spec.agent import AgentSpec
from relay.spec.api import Provider
from relay.spec.launch import Invocation, Plan, Proxying, ProxyOffer
from relay.spec.policy import COST, RUN
from relay.store.location import store_path
from relay.util.clock import now
from relay.util.errors import RelayError
from relay.util.git import repository_state
from relay.util.jsonio import Json
from relay.wrapper.registry import REGISTRY
from relay.wrapper.render import policy, terminal
from relay.wrapper.render.terminal import first_few
from relay.wrapper.run.child import Child
from relay.wrapper.run.keeper import Keeper, serve_while
from relay.wrapper.run.preflight import STORE_VARIABLE, checked_upstreams, outer_proxy, relay_command, relay_ports

if TYPE_CHECKING:
    from relay.gateway.proxy_run import ProxyRun
    from relay.policy.replay.playback import Playback
    from relay.wrapper.run.clients import Clients
    from relay.wrapper.run.runtime import BackgroundGateway


_NAMED_HOSTS = 8

log = logging.getLogger("relay")
_RUN_IS_OVER = (
    "The relay command that counted this run's spending has ended. Start the program again under relay, and use a "
    "session or day budget for work that goes on in the background."
)


class ProxyRoute:
    """Owns one run's port and credential. Without `listens`, it only stands in for them."""

    def __init__(self, listed: Sequence[str], *, listens: bool) -> None:
        self.password = os.urandom(24).hex()
        self._listener = listen("127.0.0.1:0") if listens else None
        port = self._listener.getsockname()[1] if self._listener else "PORT"
        folder = Path(tempfile.gettempdir()) / f"relay-{os.urandom(8).hex()}"
        url = f"http://{USER}:{self.password}@127.0.0.1:{port}"
        self.offer = ProxyOffer(url, folder, [*listed, *REGISTRY.known_hosts], REGISTRY.url_variables)

    def prepare(self, proxying: Proxying, undo: ExitStack) -> "ProxyRun":
        """Make the run's CA, and write the files of certificates."""
        from relay.gateway.proxy_run import ProxyRun

        assert self._listener
        run = ProxyRun(self._listener, self.password, proxying.hosts)
        self.offer.folder.mkdir(mode=0o700)
        undo.callback(shutil.rmtree, self.offer.folder, ignore_errors=True)
        run.authority.write_bundles(proxying.bundles)
        return run


def cause_of_silence(run: "ProxyRun") -> str:
    """Explain why no model call came through the proxy."""
    if run.opened and not run.requests:
        return (
            f"a client connected to {some_of(run.opened)} and asked nothing, so it probably does not trust this run's "
            "CA. It may bring certificates of its own, as Java does; try --route base-url."
        )
    if run.tunnelled:
        return f"{some_of(run.tunnelled)} passed unread. If models are served there, name it with --record-host."
    if run.requests:
        return "requests passed to the hosts that are recorded, but none was a call in an API that relay reads."
    return (
        "nothing came to the proxy. The program made no call, or it ignores HTTPS_PROXY, as Node's fetch does unless "
        "NODE_USE_ENV_PROXY=1 is set (Node 22.21 or 24). A server on this machine, or on plain HTTP, needs "
        "--record-host with its URL."
    )


def some_of(hosts: set[str]) -> str:
    return first_few(sorted(hosts), _NAMED_HOSTS)


def check_policy(settings: Settings, plan: Plan, title: str) -> None:
    """Refuse a launch that would spend unseen. What else is amiss becomes a notice."""
    policy = settings.policy
    if policy.has_limit_on(COST) and plan.model and _is_unpriced(plan.model, settings):
        mend = "Run relay prices update, add it under [prices] in config.toml, or set --max-tokens instead."
        fault = f"the cost limit cannot hold, since {plan.model} has no price. {mend}"
        _object(fault, plan, is_fatal=not policy.only_observes)
    if policy.may_stop and (cause := _why_calls_escape(plan)):
        _object(f"the budget or loop guard cannot hold. {cause}", plan, is_fatal=not policy.only_observes)
    if policy.tool_rules and not plan.can_deny_tools:
        obstacle = plan.hook_obstacle or f"relay has no hook that can deny a tool of {title}."
        way_on = " To run without the rules, set fail_closed = false under [policy]." if policy.guards_tools else ""
        _object(f"tool rules do not hold in this run. {obstacle}{way_on}", plan, is_fatal=policy.guards_tools)
    if policy.adds_cache_markers and not plan.is_routed:
        plan.notices.append("cache markers cannot be added, since the traffic does not pass through relay.")


def _is_unpriced(model: str, settings: Settings) -> bool:
    from relay.prices.pricing import Prices

    return Prices(settings.prices).surely_lack(model)


def _why_calls_escape(plan: Plan) -> str:
    if plan.asks_the_enforcer:
        return ""
    if plan.left_alone:
        return plan.left_alone[0]
    return "" if plan.is_routed else "The model calls would not pass through relay. Pass --route proxy."


def _object(fault: str, plan: Plan, *, is_fatal: bool) -> None:
    if is_fatal:
        raise RelayError(fault)
    plan.notices.append(fault)


class WrappedRun:
    def __init__(
        self, launch: "Launch", plan: Plan, upstreams: Upstreams, listener: socket.socket, proxy: ProxyRoute | None
    ) -> None:
        self._launch = launch
        self._plan = plan
        self._upstreams = upstreams
        self._listener = listener
        self._proxy = proxy if plan.proxying else None
        self._proxy_run: ProxyRun | None = None
        self._clients_files = contextlib.ExitStack()  # The keeper removes them, if it takes over.
        self._urls = [url_of(listener), *([self._proxy.offer.url] if self._proxy else [])]
        # These are read before the agent can change or remove the folder.
        self._project, entered = os.getcwd(), os.environ.get("PWD", "")
        self._alias = entered if entered != self._project and os.path.realpath(entered) == self._project else ""
        self._git = repository_state(self._project)
        # A hook that gives up waiting for the gateway to start hangs up, and then only a token shows whose it was.
        made_up = RUN_TOKEN_PREFIX + os.urandom(16).hex() if launch.agent else ""
        self._token = os.environ.get(TOKEN_VARIABLE) or made_up

    def run(self) -> int:
        """Return the agent's exit code, or the negated signal."""
        child, code = Child(), None
        try:
            with contextlib.ExitStack() as own_files, self._clients_files:
                self._plan.prepare(self._clients_files if self._plan.clients_need_files else own_files)
                if self._proxy and self._plan.proxying:
                    self._proxy_run = self._proxy.prepare(self._plan.proxying, self._clients_files)
                for notice in self._plan.notices:
                    log.warning("%s", notice)
                # Nothing can answer in a replay's place.
                keeper = (
                    None if self._launch.playback else Keeper([*self._listeners, *self._plan.locks], self._take_over)
                )
                started = now()
                # Before the slow imports: the port is open, so the agent's first requests simply wait in its backlog.
                agent = child.start(self._plan.argv, self._environment)
                if keeper:
                    keeper.watch(agent)
                code = self._record(child, keeper, started)
                if keeper and self._leaves_clients_to(keeper):
                    self._clients_files.pop_all()
        except (RelayError, OSError) as error:
            if code is None:
                raise
            log.warning(
                "relay's entries are harmless, but could not be removed: %s The next run will try again.", error
            )
        return code or 0

    @property
    def _listeners(self) -> list[socket.socket]:
        return [self._listener, *([self._proxy_run.listener] if self._proxy_run else [])]

    @property
    def _environment(self) -> dict[str, str]:
        token = {TOKEN_VARIABLE: self._token} if self._token else {}
        return os.environ | self._plan.environment | {STORE_VARIABLE: str(store_path())} | token

    def _clients(self, agent: int = 0) -> "Clients":
        from relay.wrapper.run.clients import Clients

        return Clients(self._urls, self._plan.has_detached_clients, agent)

    def _hand_over_if_needed(self, keeper: Keeper) -> None:
        if not keeper.has_taken_over and self._clients().remain():
            keeper.hand_over()

    def _leaves_clients_to(self, keeper: Keeper) -> bool:
        self._hand_over_if_needed(keeper)
        if keeper.has_taken_over:
            log.info("%-13s goes on in process %d, until what the agent left running ends", "recording", keeper.pid)
            return True
        keeper.dismiss()
        return False

    def _take_over(self, agent: int) -> None:
        """Serve the run's clients, in the keeper's process."""
        started = now()

        def gateway() -> "BackgroundGateway":
            made = self._gateway(started)
            if made.enforcer:
                made.enforcer.awaits_first_hook = False  # the agent may be in the middle of a turn
                if self._launch.has_run_limit:
                    made.enforcer.stop_run(_RUN_IS_OVER)
            return made

        with self._clients_files:
            serve_while(self._clients(agent).remain, self._listeners, gateway)

    def _gateway(self, started: int) -> "BackgroundGateway":
        from relay.model.captures import RunInfo
        from relay.recorder.log_follower import Following
        from relay.recorder.recorder import Launched
        from relay.wrapper.run.runtime import BackgroundGateway
        from relay.wrapper.run.server import raise_file_limit

        raise_file_limit()
        launch, plan, agent = self._launch, self._plan, self._launch.agent
        info = RunInfo(
            port=self._listener.getsockname()[1],
            version=plan.version,
            project=self._project,
            alias=self._alias,
            metadata=launch.metadata,
            opened_hosts=list(self._proxy_run.hosts) if self._proxy_run else [],
            git=self._git,
            command=launch.command,
            arguments=launch.arguments,
            home=os.path.expanduser("~"),
        )
        if launch.playback:
            info = replace(info, replay=launch.playback.id)
        # In a replay, the agent's own totals count calls that nobody was billed for.
        logs = agent.logs() if agent and agent.has_growing_logs and not launch.playback else None
        following = Following(logs, os.environ, started, not plan.is_routed) if logs else None
        return BackgroundGateway(
            replace(launch.settings, upstream=plan.upstream),
            self._upstreams,
            self._listener,
            Launched(info, agent.name if agent else "", [*plan.credentials, self._token], following),
            proxy_run=self._proxy_run,
            policy=launch.settings.policy,
            playback=launch.playback,
            token=self._token,
        )

    def _record(self, child: Child, keeper: Keeper | None, started: int) -> int:
        terminal.LOG.held = held = deque[logging.LogRecord](maxlen=200)
        launch, gateway = self._launch, self._gateway(started)
        has_own_screen = launch.agent is not None and sys.stderr.isatty()
        if gateway.enforcer and launch.agent:  # a program may have work to save, and ends by itself
            gateway.enforcer.outcome.end_agent = child.terminate
        if launch.playback:
            launch.playback.begin_run(child.terminate)
        if gateway.enforcer and not has_own_screen:
            gateway.enforcer.outcome.on_first = policy.tell_warning
        if keeper:  # new calls must not wait for those that this process still has to finish
            gateway.on_slow_exit = partial(self._hand_over_if_needed, keeper)
        with gateway:
            child.on_impatience = gateway.hurry
            code = child.wait()
        terminal.LOG.held = None
        for record in held if log.isEnabledFor(logging.DEBUG) else ():  # the summary has every warning's count
            terminal.LOG.emit(record)
        self._report(gateway, has_told_warnings=not has_own_screen)
        return os.EX_TEMPFAIL if gateway.enforcer and gateway.enforcer.outcome.has_stopped_work else code

    def _report(self, gateway: "BackgroundGateway", *, has_told_warnings: bool) -> None:
        from relay.wrapper.render import summary

        proxy_run, calls = self._proxy_run, gateway.recorder.tally.totals.model_calls
        if_no_call = cause_of_silence(proxy_run) if proxy_run else ""
        if gateway.enforcer and gateway.enforcer.outcome.refusals:
            if_no_call = "the first was stopped."
        summary.report(gateway.recorder.runner, self._plan.if_silent, if_no_call)
        if proxy_run and not proxy_run.requests and calls:
            log.warning("only hooks saw the model calls: %s", cause_of_silence(proxy_run))
        elif proxy_run and proxy_run.tunnelled and calls:
            log.info("%-13s %s", "passed unread", some_of(proxy_run.tunnelled))
        if proxy_run and proxy_run.tunnelled and self._launch.settings.policy.limits:
            log.warning("the budget counts nothing that passed unread. If a provider is among it, pass --record-host.")
        if gateway.enforcer:
            policy.report(gateway.enforcer, calls, has_told_warnings=has_told_warnings)


@dataclass(frozen=True)
class Launch:
    settings: Settings
    agent: AgentSpec | None
    command: list[str]  # empty for the agent's configured command
    arguments: list[str]
    flagged: frozenset[str] = frozenset()
    bind: str | None = None
    flagged_route: str | None = None
    hook_style: str | None = None
    metadata: Json = field(default_factory=dict)
    flagged_hosts: Sequence[str] = ()
    playback: "Playback | None" = None

    @property
    def agent_settings(self) -> Json:
        return self.settings.agents.get(self.agent.name if self.agent else "", {})

    @property
    def route(self) -> str:
        return self.flagged_route or self.agent_settings.get("route") or self.settings.route

    @property
    def has_run_limit(self) -> bool:
        return any(limit.scope == RUN for limit in self.settings.policy.limits)

    @property
    def _flagged_providers(self) -> list[Provider]:
        return [each for each in REGISTRY.providers if each.key in self.flagged]

    def _proxy_route(self, *, listens: bool) -> ProxyRoute | None:
        listed = [*self.flagged_hosts, *self.agent_settings.get("record_hosts", ()), *self.settings.record_hosts]
        return ProxyRoute(listed, listens=listens) if self.route == PROXY else None

    def full_command(self) -> list[str]:
        if self.command or not self.agent:
            return self.command
        configured = self.agent_settings.get("command") or self.agent.command
        if os.path.isfile(path := os.path.expanduser(configured)):  # a path with spaces needs no quotes
            return [path]
        try:
            first, *rest = shlex.split(configured)
        except ValueError as error:
            raise RelayError(f"cannot read agents.{self.agent.command}.command: {error}. Fix its quotes.") from None
        return [os.path.expanduser(first), *rest]

    def plan(self, gateway_url: str, proxy: ProxyRoute | None = None, *, will_run: bool = False) -> Plan:
        proxy = proxy or self._proxy_route(listens=False)
        invocation = Invocation(
            self.full_command(),
            self.arguments,
            os.environ,
            gateway_url,
            relay_command(),
            REGISTRY.providers,
            self.agent_settings,
            self.settings.upstream,
            self.flagged,
            self.route,
            self.hook_style,
            relay_ports(),
            proxy.offer if proxy else None,
            self.settings.policy,
            self.playback.replay if self.playback else None,
            will_run,
        )
        plan = (self.agent or REGISTRY.program).plan(invocation)
        bypass = Network().bypass_for_loopback() if plan.bypasses_proxy else {}
        plan.environment = {"NEMO_RELAY_GATEWAY_URL": gateway_url} | bypass | plan.environment
        plan.credentials += [proxy.password] if proxy else []
        return plan

    def require_executable(self) -> None:
        if not shutil.which(name := self.full_command()[0]):
            mend = (
                f"Install it ({self.agent.install}), or set agents.{self.agent.command}.command in config.toml."
                if self.agent
                else ""
            )
            raise RelayError(f"cannot find {name} on PATH. {mend or 'Check its spelling, and that it is executable.'}")

    def fitted_to_outer_run(self) -> "Launch":
        """Take the proxy route inside a run that does, whose proxy would count our hooks' calls again."""
        if not (self.agent and self.route != PROXY and outer_proxy()) or self.plan("http://127.0.0.1:PORT").is_routed:
            return self
        log.info("this run is inside one on the proxy route, so it takes that route too.")
        return replace(self, flagged_route=PROXY)

    def dry_run(self) -> None:
        plan = self.plan(f"http://{self.bind or '127.0.0.1:PORT'}")
        click.echo(self._describe(plan))
        self._check_policy(plan)
        for notice in plan.notices:
            log.warning("%s", notice)

    def run(self, *, show_plan: bool) -> int:
        self.require_executable()
        listener = self._listen()
        proxy = self._proxy_route(listens=True)
        plan = self.plan(url_of(listener), proxy, will_run=True)
        self._check_policy(plan)
        upstreams = checked_upstreams(plan.upstream, listener, plan.only_provider)
        upstreams.flagged = self._flagged_providers
        upstreams.keys = KeyCheck(os.environ, plan.dotenvs)
        upstreams.own_client = plan.own_client
        upstreams.refused_clients = plan.refused_clients
        if show_plan:
            click.echo(self._describe(plan), err=True)
        return WrappedRun(self, plan, upstreams, listener, proxy).run()

    def _check_policy(self, plan: Plan) -> None:
        if plan.outlives_launch and self.has_run_limit and not self.settings.policy.only_observes:
            raise RelayError(
                "a run's budget ends with this command, so it cannot hold for a background session. Set the limit "
                "under [policy.session] or [policy.day] in config.toml instead."
            )
        check_policy(self.settings, plan, self.agent.title if self.agent else "this program")

    def _listen(self) -> socket.socket:
        if self.bind and not is_loopback(self.bind.rpartition(":")[0].strip("[]")):
            raise RelayError(f"a wrapped run listens on loopback only, unlike {self.bind}. Use 127.0.0.1:PORT.")
        return listen(self.bind or "127.0.0.1:0")

    def _describe(self, plan: Plan) -> str:
        from relay.wrapper.render.plan import describe_plan

        return terminal.inert(describe_plan(plan, self.settings, self.route, self._flagged_providers))
