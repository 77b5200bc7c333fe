"""What the tests of OpenCode and of Gemini CLI share."""

import shutil
from contextlib import ExitStack, contextmanager

from relay.model.spans import SideTask, Subagent, ToolCall
from relay.spec.launch import Invocation
from relay.wrapper.registry import REGISTRY
from support.checks import assert_coherent, spans_of
from support.grading import well_formed
from support.scripts import link_program
from support.world import ENVS

GATEWAY = "http://127.0.0.1:5000"
SMALL_HOOKS_ONLY = "gateway = {max_hook_payload_bytes = 3000, max_passthrough_body_bytes = 3000}"
METADATA_ONLY = '[[components]]\nkind = "masking"\nconfig.metadata_only = true'


def plan(agent, *arguments, env=None, **more):
    invocation = Invocation([agent], list(arguments), env or {}, GATEWAY, ["/bin/relay"], **more)
    return REGISTRY.agents_by_name[agent].plan(invocation)


def install(world, agent):
    link_program(world, ENVS / "npm-more/node_modules/.bin" / agent, "interop")
    (world.bin / "node").symlink_to(shutil.which("node"))


def turns(trace):
    return [(turn.prompt.text, turn.answer, turn.error) for turn in trace.turns]


def outcomes(trace):
    return sorted((tool.name, tool.error) for tool in spans_of(trace, ToolCall))


def subagents(trace):
    """Each one's task, as the tool call above it gave it, and its answer."""
    return sorted(
        (each.parent.request.arguments["prompt"], each.answer, each.error) for each in spans_of(trace, Subagent)
    )


def side_calls(trace):
    return [each.name for each in spans_of(trace, SideTask)]


def assert_exported(world, backend):
    exports = world.exports(backend)
    assert list(well_formed(exports)) == []
    (trajectory,) = exports.trajectories
    assert_coherent(trajectory)


@contextmanager
def prepared(made):
    with ExitStack() as undo:
        made.prepare(undo)
        yield
