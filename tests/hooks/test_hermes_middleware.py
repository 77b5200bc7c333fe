"""Hermes from the inside: real Hermes with the plugin and no routing, and the hooks that only newer ones have."""

import contextlib
import json
import sqlite3
import sys
from types import SimpleNamespace

import pytest
import yaml

from relay.hooks.hermes import plugin
from relay.wrapper.setup.demo.provider import Answer
from support.agents import METADATA_ONLY, by_prompt, install_hermes
from support.clouds import as_event_stream, as_sse, frame
from support.conversations import with_summaries
from support.rig import ORIGIN, Rig, announce_call, assistant, completion, only_trace, report_call, traces, user
from support.terminal import Terminal
from support.upstreams import RawServer, whole
from support.world import write

pytestmark = pytest.mark.slow
PROMPT = "Run echo."
ELSEWHERE = "http://provider.test/v1"


def run_hermes(world, *arguments, env=None):
    return world.run("hermes", "--hooks", "plugin", "--", "-z", PROMPT, *arguments, env=env)


def parts(request):
    return [[each.key for each in part] for part in (request.system, request.tools, request.history)]


@pytest.mark.parametrize("mode", ["chat", "messages", "responses"])
def test_requests_and_replies_are_whole_in_each_api_mode(world, provider, mode):
    long = Answer("word " * 20_000, "Think.", [("terminal", {"command": "seq 9000"})], cached_tokens=300)
    provider.script = by_prompt({PROMPT: [long, Answer("Done.")]})
    install_hermes(world, provider.url, mode)
    assert run_hermes(world).stdout == "Done.\n"
    calls, sent = only_trace().calls, [request for _, _, request in provider.requests if request.tools]
    assert [parts(call.request) for call in calls] == [parts(request) for request in sent]
    assert [(call.incomplete, call.seen_by, call.request.api) for call in calls] == [
        ("", ("hook", "middleware"), mode)
    ] * 2
    first = calls[0].reply
    assert (first.message.text, first.message.reasoning, first.usage.prompt, first.usage.cache_read) == (
        long.text,
        "Think.",
        1000,
        300,
    )
    body = world.json("show", "--call", "1")["request"]["body"]
    assert (len(body["tools"]), "timeout" in body) == (len(sent[0].tools), False)


def answering_posts(*replies):
    waiting = list(replies)

    def answer(request, connection):
        is_call = request.line.startswith("POST") and b"terminal" in request.body
        connection.sendall(waiting.pop(0) if is_call else whole(b"{}", 404))

    return answer


def chat_stream(text, reason, **usage):
    choice = {"index": 0, "delta": {"role": "assistant", "content": text}, "finish_reason": reason}
    counts = {"prompt_tokens": 100, "completion_tokens": 7, "total_tokens": 107} | usage
    head = {"id": "gen-1", "object": "chat.completion.chunk", "created": 0, "model": "mock-model"}
    return as_sse(head | {"choices": [choice]}, head | {"choices": [], "usage": counts})


def test_a_failure_a_reply_cut_at_the_cap_and_a_reported_cost(world):
    busy = whole(b'{"error": {"message": "busy"}}', 429, "Content-Type: application/json", "Retry-After: 1")
    replies = busy, chat_stream("Half", "length", cost=0.25), chat_stream(" and the rest.", "stop", cost=0.5)
    with RawServer(answering_posts(*replies)) as upstream:
        install_hermes(world, upstream.url)
        assert run_hermes(world).stdout == "Half and the rest.\n"
    trace = only_trace()
    assert [(call.reply.status, call.reply.is_capped, call.reply.usage.prompt) for call in trace.calls] == [
        (429, False, None),
        (None, True, 100),
        (None, False, 100),
    ]
    assert (trace.totals.cost_usd, trace.calls[2].cost.basis, trace.calls[2].reply.id) == (0.75, "reported", "")


def test_a_cache_write_is_priced_by_its_own_lifetime(world):
    lifetimes = {"ephemeral_5m_input_tokens": 0, "ephemeral_1h_input_tokens": 100_000}
    usage = {"input_tokens": 0, "output_tokens": 0, "cache_creation_input_tokens": 100_000, "cache_creation": lifetimes}
    message = {"id": "msg_1", "type": "message", "role": "assistant", "model": "claude-opus-4-5", "content": []}
    events = [
        {"type": "message_start", "message": message | {"usage": usage}},
        {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": "Done."}},
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": 0}},
        {"type": "message_stop"},
    ]
    stream = "".join(f"event: {each['type']}\ndata: {json.dumps(each)}\n\n" for each in events)
    with RawServer(answering_posts(whole(stream.encode(), 200, "Content-Type: text/event-stream"))) as upstream:
        install_hermes(world, upstream.url, "messages")
        run_hermes(world)
    assert only_trace().totals.cost_usd == pytest.approx(1.0)


def test_bedrocks_converse_passes_there_too(world):
    reply = as_event_stream(
        frame("messageStart", {"role": "assistant"}),
        frame("contentBlockDelta", {"contentBlockIndex": 0, "delta": {"text": "Done."}}),
        frame("contentBlockStop", {"contentBlockIndex": 0}),
        frame("messageStop", {"stopReason": "end_turn"}),
        frame("metadata", {"usage": {"inputTokens": 1000, "outputTokens": 20, "totalTokens": 1020}}),
    )
    with RawServer(answering_posts(reply)) as upstream:
        model = {"provider": "bedrock", "default": "amazon.nova-pro-v1:0", "context_length": 200_000}
        write(install_hermes(world, upstream.url), yaml.dump({"model": model}))
        keys = {"AWS_ACCESS_KEY_ID": "fake", "AWS_SECRET_ACCESS_KEY": "fake", "AWS_EC2_METADATA_DISABLED": "true"}
        run_hermes(world, env=keys | {"AWS_REGION": "us-east-1", "AWS_ENDPOINT_URL": upstream.url})
    (call,) = only_trace().calls
    sent = json.loads(next(each.body for each in upstream.received if "converse-stream" in each.line))
    assert [tool.name for tool in call.request.tools] == [
        each["toolSpec"]["name"] for each in sent["toolConfig"]["tools"]
    ]
    assert (call.request.api, call.model, call.incomplete, call.reply.message.text, call.cost.basis) == (
        "converse",
        "amazon.nova-pro-v1:0",
        "",
        "Done.",
        "catalogue",
    )


class Context:
    """What Hermes hands to a plugin, before it had middleware."""

    def __init__(self):
        self.registered = {}

    def register_hook(self, name, callback):
        self.registered[name] = callback


class NewerContext(Context):
    register_middleware = Context.register_hook


def subscribed(context):
    sent = []

    def send(event, **fields):
        sent.append((event, fields))
        return {}

    plugin._subscribe(context, SimpleNamespace(observe=send, ask=send, reason_to_stop=send, has_policy=False))
    return sent


def test_a_hermes_without_middleware_gets_the_hooks_as_they_come():
    sent = subscribed(context := Context())
    context.registered["pre_api_request"](api_mode="chat_completions", request_messages=[user("Hi")])
    assert (list(context.registered), sent[0][1]["request_messages"]) == (list(plugin.EVENTS), [user("Hi")])


def test_auxiliary_hooks_are_asked_for_where_hermes_has_them(monkeypatch):
    monkeypatch.setitem(sys.modules, "hermes_cli.plugins", SimpleNamespace(VALID_HOOKS=set(plugin.AUXILIARY_EVENTS)))
    subscribed(context := NewerContext())
    assert set(context.registered) == {*plugin.EVENTS, *plugin.AUXILIARY_EVENTS, "llm_execution"} - {"pre_api_request"}


def call_through(context, mode, turn):
    about = {"api_mode": mode, "api_request_id": "1", "base_url": ELSEWHERE, "turn_id": turn}
    context.registered["llm_execution"](request={"messages": [user("Whole")]}, next_call=lambda _: {}, **about)


@pytest.mark.parametrize("mode", ["chat_completions", "of_the_future"])
@pytest.mark.parametrize("keeps_content", [True, False])
def test_a_gateway_that_missed_a_turns_start_has_its_prompt_from_the_next_request(world, mode, keeps_content):
    if not keeps_content:
        world.user_config(METADATA_ONLY, "plugins.toml")
    sent = subscribed(context := NewerContext())
    context.registered["pre_llm_call"](turn_id="s:t:1", user_message="Mine")
    context.registered["pre_llm_call"](turn_id="child:t:1", user_message="A subagent's")
    call_through(context, mode, "s:t:1")
    with Rig() as rig:
        for event, fields in sent[2:]:
            rig.hermes(event, **{key: value for key, value in fields.items() if value is not None})
    trace = only_trace()
    (turn,), (call,) = trace.turns, trace.calls
    texts = [turn.prompt.text, call.request.history[0].text]
    assert [text[:10] for text in texts] == (["Mine", "Whole"] if keeps_content else ["[omitted 4", "[omitted 5"])


@pytest.mark.parametrize(("text", "titled"), [("Look", "Look"), ("long " * 100_000, "Whole")], ids=["short", "long"])
def test_restating_a_large_prompt_adds_little_to_a_request(text, titled):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * 500_000}}
    sent = subscribed(context := NewerContext())
    context.registered["pre_llm_call"](turn_id="s:t:1", user_message=[{"type": "text", "text": text}, image])
    call_through(context, "chat_completions", "s:t:1")
    event, fields = sent[1]
    with Rig() as rig:
        rig.hermes(event, **{key: value for key, value in fields.items() if value is not None})
    assert (len(json.dumps(fields)) < 1000, only_trace().title) == (True, titled)


def test_hermes_is_asked_for_its_copy_of_requests_only_once_a_mode_is_unknown():
    sent = subscribed(context := NewerContext())
    call_through(context, "chat_completions", "s:t:1")
    assert "pre_api_request" not in context.registered
    call_through(context, "of_the_future", "s:t:1")
    sent.clear()
    for mode in ("of_the_future", "chat_completions"):
        context.registered["pre_api_request"](api_mode=mode)
        call_through(context, mode, "s:t:1")
    assert [event for event, _ in sent] == ["pre_api_request", plugin.REQUEST_EVENT, plugin.REPLY_EVENT]


def test_an_older_plugins_hook_before_the_middleware_is_no_call_of_its_own():
    with Rig() as rig:
        rig.hermes("pre_api_request", api_request_id="1", middleware_follows=True, user_message="Hi")
        through_middleware(rig, completion("Hello"))
    trace = only_trace()
    assert (trace.title, [call.request.history[0].text for call in trace.calls]) == ("Hi", ["Whole"])


def test_the_middleware_hands_on_the_very_objects_and_no_header():
    sent = subscribed(context := NewerContext())
    request = {"model": "m", "extra_headers": {"x-key": "secret"}, "extra_body": {"provider": "p"}, "timeout": 9}
    reply, given = object(), []

    def execute(next_call):
        return context.registered["llm_execution"](request=request, next_call=next_call, api_mode="chat_completions")

    assert execute(lambda each: given.append(each) or reply) is reply
    assert (given[0] is request, len(request), sent[0][1]["request"]) == (
        True,
        4,
        {"body": {"model": "m", "provider": "p"}},
    )
    with pytest.raises(ZeroDivisionError):
        execute(lambda _: 1 / 0)


def through_middleware(rig, reply, key="1"):
    about = {"api_request_id": key, "api_mode": "chat_completions", "base_url": ELSEWHERE}
    rig.hermes(plugin.REQUEST_EVENT, request={"body": {"model": "gpt-4o", "messages": [user("Whole")]}}, **about)
    rig.hermes(plugin.REPLY_EVENT, response=reply, **about)


def test_a_reply_that_hermes_rejects_is_billed_and_so_is_its_retry():
    with Rig() as rig:
        through_middleware(rig, completion(""))
        rig.hermes("api_request_error", api_request_id="1", reason="invalid_response")
        through_middleware(rig, completion("Hello"))
        report_call(rig, "s", assistant("Hello"))
    trace = only_trace()
    assert (trace.totals.model_calls, trace.totals.prompt_tokens) == (2, 20)
    assert "reply rejected" in [event.span.name for event in trace.events]


def test_a_shell_hooks_cut_copy_gives_way_to_the_middlewares():
    with Rig() as rig:
        announce_call(rig, "s", [user("Who...[truncated 2 chars]")], base_url=ELSEWHERE)
        through_middleware(rig, completion("Hello"))
        report_call(rig, "s", assistant("Hello"))
    (call,) = only_trace().calls
    assert (call.request.history[0].text, call.seen_by) == ("Whole", ("hook", "middleware"))


def test_a_stream_that_broke_is_no_reply_cut_at_the_cap():
    with Rig() as rig:
        choice = {"message": assistant("Ha"), "finish_reason": "length"}
        through_middleware(rig, {"id": "partial-stream-stub", "choices": [choice]})
    (call,) = only_trace().calls
    assert (call.error, call.reply.is_capped) == ("the stream ended before its last event", False)


@pytest.mark.parametrize("is_routed", [False, True])
@pytest.mark.parametrize("keeps_content", [True, False])
def test_an_auxiliary_call_is_one_side_call_and_disturbs_no_other(world, is_routed, keeps_content):
    if not keeps_content:
        world.user_config(METADATA_ONLY, "plugins.toml")
    asked = [{"role": "system", "content": "Name it."}, user("A chat about pears")]
    about = {"aux_task": "title_generation", "api_request_id": "aux-1", "started_at": 5.5, "turn_id": "s:t:1"}
    about |= {"api_mode": "anthropic_messages", "model": "gpt-4o-mini", "base_url": ORIGIN if is_routed else ELSEWHERE}
    with Rig() as rig:
        rig.hermes("pre_llm_call", user_message="Hi", turn_id="s:t:1")
        announce_call(rig, "s", [user("Hi")], base_url=ELSEWHERE, turn_id="s:t:1")
        rig.hermes("pre_auxiliary_call", request_messages=asked, request={"body": {"messages": asked}}, **about)
        if is_routed:
            rig.call({"model": "gpt-4o-mini", "messages": asked}, completion("Pears", 50))
        usage, reply = {"prompt_tokens": 50, "output_tokens": 2}, {"assistant_message": assistant("Pears")}
        rig.hermes("post_auxiliary_call", usage=usage, response=reply, error=None, **about)
        report_call(rig, "s", assistant("Hello"), turn_id="s:t:1")
        rig.hermes("on_session_end", turn_id="s:t:1")
    trace = only_trace()
    assert [(call.side, call.reply.usage.prompt, call.error) for call in trace.calls] == [
        ("", 10, ""),
        ("title", 50, ""),
    ]
    assert ([turn.error for turn in trace.turns], trace.model) == ([""], "gpt-4o")


@pytest.mark.parametrize("announced", [("asked", "refused"), ("refused", "asked")])
@pytest.mark.parametrize("reported", [("asked", "refused"), ("refused", "asked")])
@pytest.mark.parametrize("ends_first", [False, True])
def test_side_calls_with_one_history_are_told_apart_by_their_models(announced, reported, ends_first):
    """A mixture of agents asks its advisers at once, and a budget may refuse one before it is recorded."""
    history = [user("Advise me.")]
    outcomes = {
        "asked": {
            "usage": {"prompt_tokens": 50, "output_tokens": 2},
            "response": {"assistant_message": assistant("No")},
        },
        "refused": {"error": "BadRequestError: Error code: 400"},
    }

    def about(model):
        call = {"aux_task": "moa_reference", "api_request_id": model, "started_at": 5.5, "turn_id": "s:t:1"}
        return call | {"model": model, "base_url": ORIGIN}

    with Rig() as rig:
        rig.hermes("pre_llm_call", user_message="Hi", turn_id="s:t:1")
        for model in announced:
            rig.hermes("pre_auxiliary_call", request_messages=history, **about(model))
        begun = rig.begin({"model": "asked", "messages": history})
        if ends_first:
            rig.end(begun, completion("No", 50))
        for model in reported:
            rig.hermes("post_auxiliary_call", **outcomes[model], **about(model))
        if not ends_first:
            rig.end(begun, completion("No", 50))
    calls = sorted((call.request.model, call.seen_by, bool(call.error)) for call in only_trace().calls)
    assert calls == [("asked", ("hook", "wire"), False), ("refused", ("hook",), True)]


@pytest.mark.parametrize("order", ["hwwh", "whwh", "wwhh", "whhw", "hwhw"])
def test_a_routed_side_call_counts_once_however_its_hooks_and_its_traffic_interleave(order):
    asked = [user("A chat about pears")]
    about = {"aux_task": "title_generation", "api_request_id": "aux-1", "started_at": 5.5, "base_url": ORIGIN}

    def wire():
        yield (begun := rig.begin(asked, headers={"x-nemo-relay-session-id": "s"}))
        yield rig.end(begun, "Pears")

    def hooks():
        yield rig.hermes("pre_auxiliary_call", request_messages=asked, **about)
        yield rig.hermes("post_auxiliary_call", response={"assistant_message": assistant("Pears")}, **about)

    with Rig() as rig:
        rig.hermes("on_session_start")
        sources = {"w": wire(), "h": hooks()}
        for source in order:
            next(sources[source])
    assert [call.reply.message.text for call in only_trace().calls] == ["Pears"]


def test_the_system_prompt_of_a_newer_hook_stands_in_for_a_cut_one():
    body = {"system": "You are...[truncated 9 chars]"}
    with Rig() as rig:
        more = {"api_mode": "anthropic_messages", "request": {"body": body}, "system_prompt": "You are a helper."}
        announce_call(rig, "s", [user("Hi")], base_url=ELSEWHERE, **more)
        report_call(rig, "s", assistant("Hello"))
    (call,) = only_trace().calls
    assert ([each.text for each in call.request.system], call.incomplete) == (["You are a helper."], "")


def route_flags(world, provider, route):
    """Return relay's flags, and the base URL for Hermes's config."""
    world.env |= {"NEMO_RELAY_OPENAI_BASE_URL": f"{provider.url}/v1", "NEMO_RELAY_ANTHROPIC_BASE_URL": provider.url}
    url = "${NEMO_RELAY_GATEWAY_URL}" if route == "base-url" else provider.url
    return ["--route", "proxy"] * (route == "proxy"), url


@pytest.mark.parametrize("mode", ["chat", "messages", "responses"])
@pytest.mark.parametrize("route", ["unrouted", "base-url", "proxy"])
def test_with_no_policy_a_title_and_the_summary_at_the_iteration_limit_count_once(world, provider, mode, route):
    working = Answer(tools=[("terminal", {"command": "echo 1"})])
    provider.script = lambda request: working if request.tools else Answer("So far.")
    flags, url = route_flags(world, provider, route)
    install_hermes(world, url, mode)
    done = world.run("hermes", *flags, "--", "chat", "--max-turns", "2", "-q", PROMPT, env={"TEST_AWAITS_TITLE": "1"})
    assert ("So far." in done.stdout, "not counted" in done.stderr, "warning" in done.stderr) == (True, False, False)
    assert world.json("import")["grown"] == 0
    trace = only_trace()
    sides = ["", "", "summary" if route == "unrouted" else "", "title"]
    assert ([call.side for call in trace.calls], [call.error for call in trace.calls]) == (sides, [""] * 4)
    assert (len(provider.requests), trace.totals.prompt_tokens) == (4, 4000)


def compact_between_turns(world, provider, *command):
    """Chat for three turns, compact, and chat for one more. Return the session's ids."""
    provider.script = with_summaries(lambda request: Answer(f"Reply {len(provider.requests)}."), "summarization agent")
    compression = {"in_place": False, "protect_last_n": 1, "protect_first_n": 0}
    quiet = {"auxiliary": {"title_generation": {"enabled": False}}, "display": {"busy_input_mode": "queue"}}
    install_hermes(world, provider.url, compression=compression, **quiet)
    terminal = Terminal(world, *command)
    for number in (1, 2, 3):
        terminal.expect("❯", f"Question {number}\r").expect(f"Reply {number}.")
    terminal.expect("❯", "/compress\r").expect("Compressed:")
    terminal.expect("❯", "Question 4\r").expect("Reply 5.").expect("❯", "/quit\r")
    assert terminal.finish() == 0
    with contextlib.closing(sqlite3.connect(world.home / ".hermes/state.db")) as state:
        first, second = (row[0] for row in state.execute("SELECT id FROM sessions ORDER BY started_at"))
    return first, second


@pytest.mark.parametrize("hooks", ["plugin", "shell"])
def test_a_compaction_between_turns_keeps_the_session_whole(world, provider, hooks):
    chat = "run", "--agent", "hermes", "--hooks", hooks, "--", "chat"
    first, second = compact_between_turns(world, provider, world.relay, *chat)
    world.run(*chat, "--resume", second, "-q", "Question 5")
    assert list(traces()) == [first]
    outcome, trace = world.json("import"), only_trace()
    assert (outcome["new"], outcome["grown"], len(trace.turns)) == (0, 0, 5)
    assert [call.side for call in trace.calls] == ["", "", "", *["compaction"] * (hooks == "plugin"), "", ""]


def test_a_session_first_recorded_after_its_compaction_is_the_one_that_the_import_finds(world, provider):
    first, second = compact_between_turns(world, provider, str(world.bin / "hermes"), "chat")
    world.run("hermes", "--", "chat", "--resume", second, "-q", "Question 5")
    world.run("import")
    assert {name: (len(each.turns), len(each.calls)) for name, each in traces().items()} == {first: (5, 5)}
