"""The checks of `relay doctor` on the agents' logs: what is followed, the last sync, and what may soon be lost."""

import os
from collections.abc import Iterator

from relay.config.settings import Settings
from relay.sources.lacking import lacking
from relay.sources.survey import Survey, usual_homes
from relay.spec.agent import AgentSpec, Check
from relay.store import log_homes
from relay.store.database import Database
from relay.store.log_homes import LogHome
from relay.util.clock import now, timestamp
from relay.wrapper import following
from relay.wrapper.registry import REGISTRY
from relay.wrapper.render.terminal import local_time, plural
from relay.wrapper.setup import sync

_DAY = 86_400_000_000
_DAYS_OF_WARNING = 7


def log_checks(database: Database, settings: Settings, agents: list[AgentSpec]) -> Iterator[Check]:
    followed = log_homes.followed(database)
    yield _check_following(followed, settings)
    if followed:
        yield _check_sync(max(home.synced_at for home in followed))
    names = {agent.name for agent in agents}
    homes = dict.fromkeys([*followed, *usual_homes(database, agents, os.environ)])
    for survey in following.news_in(database, [home for home in homes if home.agent in names]):
        yield from _check_retention(database, survey)


def _check_following(followed: list[LogHome], settings: Settings) -> Check:
    if not settings.follows_logs:
        return Check("logs", "ok", "reports do not follow them, since logs.follow is false")
    if not followed:
        return Check("logs", "ok", "not followed (relay import takes them in, and follows them from then on)")
    present = [str(home.path) for home in followed if os.path.isdir(home.path)]
    return Check("logs", "ok", f"following {', '.join(present) or 'the usual folders, which are yet to be made'}")


def _check_sync(synced_at: int) -> Check:
    last = f"last at {local_time(timestamp(synced_at))}" if synced_at else "none has finished yet"
    if not (manager := sync.installed()):
        return Check("sync", "ok", f"{last}; no timer is installed (relay install sync adds one)")
    installed_at = max(path.stat().st_mtime_ns // 1000 for path in manager.paths() if path.exists())
    if now() - max(synced_at, installed_at) > _DAY:
        detail = f"{last}, though {manager.title} should run it each hour"
        return Check("sync", "warn", detail, f"see whether {following.CATCH_UP} works, then run: relay install sync")
    return Check("sync", "ok", f"{last}; {manager.title} runs it each hour")


def _check_retention(database: Database, survey: Survey) -> Iterator[Check]:
    home, agent = survey.home, REGISTRY.agents_by_name[survey.home.agent]
    if not (retention := survey.places.retention(home.path)):
        return
    before = now() - (retention.days - _DAYS_OF_WARNING) * _DAY
    if home.is_followed:  # Even a stored session lacks what its log has gained since.
        unread = {survey.places.log_of(file) for file in map(survey.file, survey.changed) if file.changed_at < before}
        number, command = len(unread), following.CATCH_UP
    else:
        number, command = lacking(database, survey, before).sessions, f"relay import --agent {agent.command}"
    if number:
        detail = (
            f"within {_DAYS_OF_WARNING} days, {agent.title} may delete {plural(number, 'log')} that the store lacks: "
            f"it keeps them for {plural(retention.days, 'day')} ({retention.setting})"
        )
        yield Check(f"{agent.command} logs", "warn", detail, f"run: {command}, and then: relay install sync")
