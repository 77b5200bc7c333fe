"""Plans a wrapped run from its settings and flags, refuses one that cannot work, and carries out the rest."""

import logging
import os
import shlex
import shutil
import sys
import tempfile
from collections import deque
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import click

from relay.config.settings import Settings
from relay.gateway.upstreams import KeyCheck, Upstreams
from relay.net.addresses import is_loopback, listen, url_of, without_credentials
from relay.net.guard import RUN_TOKEN_PREFIX, TOKEN_VARIABLE
from relay.net.outbound import PROXY, USER, Network
from relay.spec.agent import AgentSpec
from relay.spec.api import Provider
from relay.spec.launch import Invocation, Plan, ProxyOffer
from relay.spec.policy import COST, RUN, Policy
from relay.store.location import store_path
from relay.util.clock import now
from relay.util.errors import RelayError
from relay.util.git import repository_state
from relay.util.jsonio import Json
from relay.util.structs import Struct, replace
from relay.wrapper.registry import REGISTRY
from relay.wrapper.render import terminal
from relay.wrapper.run.child import Child
from relay.wrapper.run.keeper import Keeper, serve_while
from relay.wrapper.run.preflight import STORE_VARIABLE, checked_upstreams, outer_proxy, relay_command, relay_ports

if TYPE_CHECKING:
    from relay.gateway.proxy_run import ProxyRun
    from relay.policy.replay.playback import Playback
    from relay.wrapper.run.clients import Clients
    from relay.wrapper.run.server import BackgroundGateway

log = logging.getLogger("relay")
_RUN_IS_OVER = (
    "The relay command that counted this run's spending has ended. Start the program again under relay, and use a "
    "session or day budget for work that goes on in the background."
)


class Launch(Struct, frozen=True):
    settings: Settings
    agent: AgentSpec | None
    command: list[str]  # empty for the agent's configured command
    arguments: list[str]
    flags: Json = {}  # those that were given
    playback: "Playback | None" = None
    assigned_route: str = ""  # by relay, whatever the flags and the settings say

    @property
    def agent_settings(self) -> Json:
        return self.settings.agents.get(self.agent.name if self.agent else "", {})

    @property
    def route(self) -> str:
        return self.assigned_route or self.flags.get("route") or self.agent_settings.get("route") or self.settings.route

    @property
    def flagged_providers(self) -> list[Provider]:
        return [each for each in REGISTRY.providers if each.key in self.flags]

    def proxy_offer(self, port: int | str) -> ProxyOffer:
        """Make up a credential and a folder for one run on the proxy route."""
        password = os.urandom(24).hex()
        folder = Path(tempfile.gettempdir()) / f"relay-{os.urandom(8).hex()}"
        listed = [*self.flags.get("record_host", ()), *self.agent_settings.get("record_hosts", ())]
        hosts = [*listed, *self.settings.record_hosts, *REGISTRY.known_hosts]
        return ProxyOffer(f"http://{USER}:{password}@127.0.0.1:{port}", password, folder, hosts, REGISTRY.url_variables)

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

    def plan(self, gateway_url: str, offer: ProxyOffer | None = None, *, will_run: bool = False) -> Plan:
        offer = offer or (self.proxy_offer("PORT") if self.route == PROXY else None)
        invocation = Invocation(
            self.full_command(),
            self.arguments,
            os.environ,
            gateway_url,
            relay_command(),
            REGISTRY.providers,
            self.agent_settings,
            self.settings.upstream,
            frozenset(self.flags),
            self.route,
            self.flags.get("hook_style"),
            relay_ports(),
            offer,
            self.settings.policy,
            self.playback.replay if self.playback else None,
            will_run,
        )
        plan = (self.agent or REGISTRY.program).plan(invocation)
        bypass = Network().bypass_for_loopback() if plan.bypasses_proxy else {}
        plan.environment = {"NEMO_RELAY_GATEWAY_URL": gateway_url} | bypass | plan.environment
        plan.credentials += [offer.password] if offer else []
        return plan

    def require_executable(self) -> None:
        if shutil.which(name := self.full_command()[0]):
            return
        mend = "Check its spelling, and that it is executable."
        if self.agent:
            mend = f"Install it ({self.agent.install}), or set agents.{self.agent.command}.command in config.toml."
        raise RelayError(f"cannot find {name} on PATH. {mend}")

    def fitted_to_outer_run(self) -> "Launch":
        """Take the proxy route inside a run that does, whose proxy would count our hooks' calls again."""
        if not (self.agent and self.route != PROXY and outer_proxy()) or self.plan("http://127.0.0.1:PORT").is_routed:
            return self
        log.info("this run is inside one on the proxy route, so it takes that route too.")
        return replace(self, assigned_route=PROXY)

    def dry_run(self) -> None:
        plan = self.plan(f"http://{self.flags.get('bind') or '127.0.0.1:PORT'}")
        click.echo(self.describe(plan))
        check_policy(self, plan)
        for notice in plan.notices:
            log.warning("%s", notice)

    def run(self) -> int:
        """Return the agent's exit code, or the negated signal."""
        self.require_executable()
        return WrappedRun(self).run()

    def describe(self, plan: Plan) -> str:
        """Describe a plan, for `--print` and `--dry-run`."""
        from relay.masking.secrets import Masker
        from relay.wrapper.render.summary import policy_lines

        bases = Upstreams(REGISTRY, plan.upstream).bases
        upstreams = [
            f"{name}: {without_credentials(base)}" for name, base in bases.items() if plan.only_provider in ("", name)
        ]
        sections = {
            "command": [shlex.join(plan.argv)],
            "environment": [f"{name}={value}" for name, value in plan.environment.items()],
            "hooks": plan.hooks.splitlines(),
            "route": [self.route],
            **(self._about_the_proxy(plan) if plan.opened_hosts else {"upstreams": upstreams}),
            "policy": list(policy_lines(self.settings.policy)) or ["none"],
            "exporters": [f"{each.kind}: {each.where}" for each in self.settings.destinations] or ["none"],
            "store": [str(store_path())],
            "config files": [str(path) for path in self.settings.files] or ["none"],
        }
        masker = Masker()
        for credential in plan.credentials:
            masker.learn(credential)
        text = "\n".join("\n  ".join([f"{title}:", *lines]) for title, lines in sections.items())
        return terminal.inert(masker.mask(text))

    def _about_the_proxy(self, plan: Plan) -> dict[str, list[str]]:
        network, flagged = plan.upstream.network, self.flagged_providers
        own_proxy = network.proxy_for("https://any.invalid")
        replaced = [f"{each.hosts[0]}: {without_credentials(plan.upstream.base_urls[each.name])}" for each in flagged]
        return {
            "recorded hosts": [*plan.opened_hosts, "(all others are tunnelled unread)"],
            "upstreams": [*replaced, "as each request names it" + (", otherwise" if replaced else "")],
            "from relay to the provider": [
                f"proxy: {without_credentials(own_proxy) if own_proxy else 'none'}",
                f"certificates are checked against: {', '.join(['the system', *network.ca_files()])}",
            ],
            "CA": ["made for this run; its key stays in relay's memory, and no trust store is changed"],
        }


def _has_run_limit(policy: Policy) -> bool:
    return any(limit.scope == RUN for limit in policy.limits)


def check_policy(launch: Launch, plan: Plan) -> None:
    """Refuse a launch that would spend unseen. What else is amiss becomes a notice."""
    policy, enforces = launch.settings.policy, not launch.settings.policy.only_observes

    def found(fault: str, *, is_fatal: bool) -> None:
        if is_fatal:
            raise RelayError(fault)
        plan.notices.append(fault)

    if plan.outlives_launch and _has_run_limit(policy) and enforces:
        raise RelayError(
            "a run's budget ends with this command, so it cannot hold for a background session. Set the limit "
            "under [policy.session] or [policy.day] in config.toml instead."
        )
    if policy.has_limit_on(COST) and plan.model:
        from relay.prices.pricing import Prices

        if Prices(launch.settings.prices).surely_lack(plan.model):
            mend = "Run relay prices update, add it under [prices] in config.toml, or set --max-tokens instead."
            found(f"the cost limit cannot hold, since {plan.model} has no price. {mend}", is_fatal=enforces)
    if policy.may_stop and not plan.asks_the_enforcer and (plan.left_alone or not plan.is_routed):
        cause = next(iter(plan.left_alone), "The model calls would not pass through relay. Pass --route proxy.")
        found(f"the budget or loop guard cannot hold. {cause}", is_fatal=enforces)
    if policy.tool_rules and not plan.can_deny_tools:
        title = launch.agent.title if launch.agent else "this program"
        obstacle = plan.hook_obstacle or f"relay has no hook that can deny a tool of {title}."
        way_on = " To run without the rules, set fail_closed = false under [policy]." if policy.guards_tools else ""
        found(f"tool rules do not hold in this run. {obstacle}{way_on}", is_fatal=policy.guards_tools)
    if policy.adds_cache_markers and not plan.is_routed:
        plan.notices.append("cache markers cannot be added, since the traffic does not pass through relay.")


class WrappedRun:
    """Owns a launch's ports, its agent's process and its keeper."""

    def __init__(self, launch: Launch) -> None:
        if (bind := launch.flags.get("bind")) and not is_loopback(bind.rpartition(":")[0].strip("[]")):
            raise RelayError(f"a wrapped run listens on loopback only, unlike {bind}. Use 127.0.0.1:PORT.")
        self._launch = launch
        self._listener = listener = listen(bind or "127.0.0.1:0")
        self._listeners, self._urls, self._offer = [listener], [url_of(listener)], None
        if launch.route == PROXY:
            self._proxy_listener = listen("127.0.0.1:0")
            self._offer = launch.proxy_offer(self._proxy_listener.getsockname()[1])
        self._proxy_run: ProxyRun | None = None
        self._plan = plan = launch.plan(url_of(listener), self._offer, will_run=True)
        check_policy(launch, plan)
        self._upstreams = upstreams = checked_upstreams(plan.upstream, listener, plan.only_provider)
        upstreams.flagged = launch.flagged_providers
        upstreams.keys = KeyCheck(os.environ, plan.dotenvs)
        upstreams.own_client = plan.own_client
        upstreams.client_checks = plan.client_checks
        if launch.flags.get("print"):
            click.echo(launch.describe(plan), err=True)
        self._clients_files = ExitStack()  # The keeper removes them, if it takes over.
        # These are read before the agent can change or remove the folder.
        self._project, entered = os.getcwd(), os.environ.get("PWD", "")
        self._alias = entered if entered != self._project and os.path.realpath(entered) == self._project else ""
        self._git = repository_state(self._project)
        # A hook that gives up waiting for the gateway to start hangs up, and then only a token shows whose it was.
        made_up = RUN_TOKEN_PREFIX + os.urandom(16).hex() if launch.agent else ""
        self._token = os.environ.get(TOKEN_VARIABLE) or made_up

    def run(self) -> int:
        plan, child, code = self._plan, Child(), None
        try:
            with ExitStack() as own_files, self._clients_files:
                plan.prepare(self._clients_files if plan.clients_need_files else own_files)
                if self._offer and plan.opened_hosts:
                    self._prepare_proxy(self._offer)
                for notice in plan.notices:
                    log.warning("%s", notice)
                keeper = Keeper([*self._listeners, *plan.locks], self._take_over)
                own = {STORE_VARIABLE: str(store_path())} | ({TOKEN_VARIABLE: self._token} if self._token else {})
                started = now()
                # Before the slow imports: the port is open, so the agent's first requests simply wait in its backlog.
                agent = child.start(plan.argv, os.environ | plan.environment | own)
                keeper.watch(agent)
                code = self._record(child, keeper, started)
                self._part_with(keeper)
        except (RelayError, OSError) as error:
            if code is None:
                raise
            log.warning(
                "relay's entries are harmless, but could not be removed: %s The next run will try again.", error
            )
        return code or 0

    def _prepare_proxy(self, offer: ProxyOffer) -> None:
        """Make the run's CA, and write the files of certificates."""
        from relay.gateway.proxy_run import ProxyRun

        self._proxy_run = ProxyRun(self._proxy_listener, offer.password, self._plan.opened_hosts)
        self._listeners.append(self._proxy_listener)
        self._urls.append(offer.url)
        offer.folder.mkdir(mode=0o700)
        self._clients_files.callback(shutil.rmtree, offer.folder, ignore_errors=True)
        self._proxy_run.authority.write_bundles(self._plan.ca_bundles)

    def _clients(self, agent: int = 0) -> "Clients":
        from relay.wrapper.run.clients import Clients

        return Clients(self._urls, self._plan.has_detached_clients, agent)

    def _hand_over_if_needed(self, keeper: Keeper) -> None:
        if not keeper.has_taken_over and self._clients().remain():
            keeper.hand_over()

    def _part_with(self, keeper: Keeper) -> None:
        self._hand_over_if_needed(keeper)
        if keeper.has_taken_over:
            work = "refusing" if self._launch.playback else "recording"
            log.info("%-13s goes on in process %d, until what the agent left running ends", work, keeper.pid)
            self._clients_files.pop_all()
        else:
            keeper.dismiss()

    def _take_over(self, agent: int) -> None:
        """Serve the run's clients, in the keeper's process."""
        started, playback, settings = now(), self._launch.playback, self._launch.settings
        if playback:  # Its keeper must not use the store: the wrapper had that open, and SQLite cannot survive a fork.
            playback.abandon()
            settings = replace(settings, destinations=(), policy=replace(settings.policy, limits=()))
            self._launch = replace(self._launch, settings=settings)

        def gateway() -> "BackgroundGateway":
            made = self._gateway(started)
            made.records = not playback
            if enforcer := made.runtime.enforcer:
                enforcer.awaits_first_hook = False  # the agent may be in the middle of a turn
                if _has_run_limit(enforcer.policy):
                    enforcer.stop_run(_RUN_IS_OVER)
            return made

        with self._clients_files:
            serve_while(self._clients(agent).remain, self._listeners, gateway)

    def _gateway(self, started: int) -> "BackgroundGateway":
        from relay.model.captures import RunInfo
        from relay.recorder.log_follower import Following
        from relay.recorder.recorder import Launched
        from relay.wrapper.run.runtime import Runtime
        from relay.wrapper.run.server import BackgroundGateway

        launch, plan, agent = self._launch, self._plan, self._launch.agent
        info = RunInfo(
            port=self._listener.getsockname()[1],
            version=plan.version,
            project=self._project,
            alias=self._alias,
            metadata=launch.flags.get("session_metadata", {}),
            opened_hosts=list(self._proxy_run.hosts) if self._proxy_run else [],
            git=self._git,
            command=launch.command,
            arguments=launch.arguments,
            home=os.path.expanduser("~"),
            replay=launch.playback.id if launch.playback else "",
        )
        # In a replay, the agent's own totals count calls that nobody was billed for.
        logs = agent.logs() if agent and agent.has_growing_logs and not launch.playback else None
        following = Following(logs, os.environ, started, not plan.is_routed) if logs else None
        launched = Launched(info, agent.name if agent else "", [*plan.credentials, self._token], following)
        settings = replace(launch.settings, upstream=plan.upstream)
        runtime = Runtime(settings, launched, settings.policy, launch.playback)
        return BackgroundGateway(runtime, self._upstreams, self._listener, self._proxy_run, self._token)

    def _record(self, child: Child, keeper: Keeper, started: int) -> int:
        from relay.wrapper.render import summary

        terminal.LOG.held = held = deque[logging.LogRecord](maxlen=200)
        launch, gateway = self._launch, self._gateway(started)
        enforcer = gateway.runtime.enforcer
        has_own_screen = launch.agent is not None and sys.stderr.isatty()
        if enforcer and launch.agent:  # a program may have work to save, and ends by itself
            enforcer.outcome.end_agent = child.terminate
        if launch.playback:
            launch.playback.begin_run(child.terminate)
        if enforcer and not has_own_screen:
            enforcer.outcome.on_first = summary.tell_warning
        # New calls must not wait for those that this process still has to finish.
        gateway.on_slow_exit = partial(self._hand_over_if_needed, keeper)
        with gateway:
            child.on_impatience = gateway.hurry
            code = child.wait()
        terminal.LOG.held = None
        for record in held if log.isEnabledFor(logging.DEBUG) else ():  # the summary has every warning's count
            terminal.LOG.emit(record)
        runner = gateway.runtime.recorder.runner
        summary.report(runner, enforcer, self._proxy_run, self._plan.if_silent, has_told_warnings=not has_own_screen)
        return os.EX_TEMPFAIL if enforcer and enforcer.outcome.has_stopped_work else code
