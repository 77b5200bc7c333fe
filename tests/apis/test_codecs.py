import itertools
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from relay.apis import sse
from relay.config.settings import Limits, Privacy
from relay.model.captures import RunInfo
from relay.model.raw import RawResponse
from relay.recorder.capturer import Capturer
from relay.tracker.decode import decode_capture
from relay.util.health import Health
from relay.wrapper.registry import REGISTRY
from support.playback import STREAMS, api_of

KEYS = (
    "type role content text id name input output arguments choices message delta tool_calls function index usage error"
)
JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.sampled_from(["", "x", "tool_use", "function_call", "content_block_delta", "image"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS.split()), inner, max_size=5),
    max_leaves=25,
)


def ended(api, chunks, broken=""):
    capturer = Capturer(Privacy(), Limits(), REGISTRY, Health(), b"", RunInfo())
    raw = RawResponse("x", api, 10**6, 200, [], chunks, list(range(len(chunks))), broken=broken)
    return decode_capture(capturer.to_capture(raw), REGISTRY).observations[0]


def stream(*events):
    return b"".join(b"data: %s\n\n" % json.dumps(event).encode() for event in events)


def tool_delta(**fields):
    function = {key: fields.pop(key) for key in ("name", "arguments") if key in fields}
    return {"choices": [{"delta": {"tool_calls": [fields | {"function": function}]}}]}


@pytest.mark.parametrize("name", STREAMS)
@settings(max_examples=15)
@given(data=st.data())
def test_a_stream_cut_anywhere_gives_the_start_of_its_text_and_says_so(name, data):
    api, body = api_of(STREAMS[name]["path"]), STREAMS[name]["response"].encode()
    whole = ended(api, [body]).reply
    assert (whole.message.text or None) == STREAMS[name]["expect"]["text"]
    cut = ended(api, [body[: data.draw(st.integers(0, len(body)))]], broken="cancelled").reply
    assert whole.message.text.startswith(cut.message.text)
    assert cut.error or cut.message.text == whole.message.text


@given(st.data())
def test_under_any_chunking_the_first_token_is_timed_by_the_chunk_that_brought_it(data):
    opening = b": waiting\n\n" + stream({"choices": [{"delta": {"role": "assistant", "content": ""}}]})
    body = opening + stream({"choices": [{"delta": {"content": "Hi"}}]})
    cuts = [0, *sorted(data.draw(st.sets(st.integers(1, len(body) - 1)))), len(body)]
    number = ended("chat", [body[start:stop] for start, stop in itertools.pairwise(cuts)]).first_token_at
    assert cuts[number] <= body.index(b'"content": "Hi') < cuts[number + 1]


@given(
    st.lists(st.lists(st.text(st.characters(exclude_characters="\r\n", codec="utf-8")), min_size=1)),
    st.sampled_from(["\n", "\r", "\r\n"]),
)
def test_framing_returns_what_was_framed(events, newline):
    framed = "".join(
        f": ping{newline}" + "".join(f"data: {line}{newline}" for line in lines) + newline for lines in events
    )
    assert [data.decode() for _, data in sse.events(framed.encode())] == ["\n".join(lines) for lines in events]


_USUAL_PIECES = [
    b'data: {"a": 1}\n\n',
    b'event: a\ndata: {"b": 2}\n\n',
    b"event: error\ndata: no\n\n",
    b"data: [DONE]\n\n",
]
_OTHER_PIECES = [b"event: b\n", b"event: c ", b"data: ", b"data:{}\n", b"\n", b"\r", b": ping\n", b"{}"]


@settings(max_examples=500)
@given(st.lists(st.sampled_from(3 * _USUAL_PIECES + _OTHER_PIECES), max_size=6))
def test_a_stream_reads_the_same_after_a_comment_has_made_its_layout_unusual(pieces):
    assert sse.read(b"".join(pieces)) == sse.read(b": unusual\n" + b"".join(pieces))


@pytest.mark.parametrize("api", REGISTRY.codecs)
@given(st.lists(JSON, max_size=4))
def test_no_shape_of_json_breaks_a_codec(api, values):
    request = REGISTRY.codecs[api].read_request(
        {"messages": values, "input": values, "tools": values, "system": values}
    )
    assert all(isinstance(message.captioned, str) for message in request.history)
    assert all(isinstance(tool.arguments, dict) for tool in ended(api, [stream(*values)]).reply.message.tool_requests)


@pytest.mark.parametrize(
    "deltas",
    [
        [tool_delta(index=1, id="a", name="look", arguments='{"n"'), tool_delta(index=1, arguments=":1}")],
        [tool_delta(index=0, id="a", name="look", arguments='{"n"'), tool_delta(index=0, id="b", arguments=":1}")],
        [tool_delta(id="a", name="look", arguments='{"n"'), tool_delta(arguments=":1}")],
        [tool_delta(index=0, id="a", name="look", arguments={"n": 1})],
    ],
)
def test_quirky_fragments_make_one_tool_call(deltas):
    (tool,) = ended("chat", [stream(*deltas), b"data: [DONE]\n\n"]).reply.message.tool_requests
    assert (tool.id, tool.name, tool.arguments) == ("a", "look", {"n": 1})


def test_a_surrogate_pair_split_across_events_is_joined():
    halves = ({"choices": [{"delta": {"content": half}}]} for half in ("\ud83d", "\ude00", "\ud800"))
    assert ended("chat", [stream(*halves)]).reply.message.text == "😀\ufffd"


def test_hanging_up_after_the_last_event_is_no_failure():
    body = STREAMS["msg-usage-zero-at-start"]["response"].encode()
    assert ended("messages", [body], broken="cancelled").reply.error == ""
    assert ended("messages", [body[:600]], broken="cancelled").reply.error == "cancelled"


@pytest.mark.parametrize(
    ("api", "body"),
    [
        ("chat", {"choices": [{"message": {"content": None, "refusal": "No."}}]}),
        ("messages", {"content": [{"type": "text", "text": "No."}], "stop_reason": "refusal"}),
        ("responses", {"output": [{"type": "message", "content": [{"type": "refusal", "refusal": "No."}]}]}),
    ],
)
def test_a_refusal_keeps_its_text(api, body):
    reply = REGISTRY.codecs[api].read_reply(body)
    assert (reply.refused, reply.message.text, reply.error) == (True, "No.", "")


@pytest.mark.parametrize(
    ("api", "image", "document"),
    [
        (
            "chat",
            {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}},
            {"type": "file", "file": {"file_data": "data:application/pdf;base64,BBBB"}},
        ),
        (
            "messages",
            {"type": "image", "source": {"media_type": "image/png", "data": "AAAA"}},
            {"type": "document", "source": {"media_type": "application/pdf", "data": "BBBB"}},
        ),
        (
            "responses",
            {"type": "input_image", "image_url": "data:image/png;base64,AAAA"},
            {"type": "input_file", "file_data": "data:application/pdf;base64,BBBB"},
        ),
    ],
)
def test_images_and_documents_are_kept(api, image, document):
    (message,) = REGISTRY.codecs[api].read_message({"role": "user", "content": [image, document]})
    assert [(each.kind, each.media_type, each.data) for each in message.media] == [
        ("image", "image/png", "AAAA"),
        ("document", "application/pdf", "BBBB"),
    ]


def test_free_form_and_provider_run_tools():
    output = [
        {"type": "custom_tool_call", "call_id": "a", "name": "apply_patch", "input": "{}"},
        {"type": "web_search_call", "id": "b", "status": "completed", "action": {"query": "toml"}},
    ]
    patch, search = REGISTRY.codecs["responses"].read_reply({"output": output}).message.tool_requests
    assert (patch.arguments, patch.run_by_provider) == ({"input": "{}"}, False)
    assert (search.name, search.arguments, search.run_by_provider) == (
        "web_search",
        {"action": {"query": "toml"}},
        True,
    )


def test_usage_keeps_lifetimes_cost_and_unknowns():
    usage = ended("messages", [STREAMS["msg-json-cache-ttl-breakdown"]["response"].encode()]).reply.usage
    assert (usage.cache_write, usage.cache_write_5m, usage.cache_write_1h, usage.reasoning) == (900, 100, 800, None)
    assert (
        REGISTRY.codecs["chat"].read_reply({"choices": [], "usage": {"cost": {"total": 0.5}}}).usage.reported_cost
        == 0.5
    )


def test_whole_calls_with_neither_id_nor_index_stay_apart():
    deltas = [tool_delta(name="look", arguments=f'{{"n":{number}}}') for number in (1, 2)]
    tools = ended("chat", [stream(*deltas)]).reply.message.tool_requests
    assert [tool.arguments for tool in tools] == [{"n": 1}, {"n": 2}]


def test_a_delta_of_zeros_does_not_erase_the_prompts_count():
    start = {"type": "message_start", "message": {"usage": {"input_tokens": 500}}}
    end = {"type": "message_delta", "usage": {"input_tokens": 0, "output_tokens": 4}}
    assert ended("messages", [stream(start, end)]).reply.usage.prompt == 500


def test_an_item_that_we_do_not_know_is_no_part_of_the_answer():
    output = [{"type": "mcp_list_tools", "tools": []}, {"type": "message", "content": "Hi"}]
    assert REGISTRY.codecs["responses"].read_reply({"output": output}).message.text == "Hi"
