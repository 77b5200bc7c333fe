"""relay's trace of a real model's conversation, against two witnesses that share no code with relay.

One is the official SDK, which reads the same reply. The other is llama-server's tokenizer and counters, asked directly.
No test expects particular words of the model.
"""

import json
import os
import shutil
import subprocess
import urllib.request
from functools import partial
from typing import NamedTuple

import anthropic
import openai
import pytest

from support.world import eventually, free_port

pytestmark = pytest.mark.live

MODEL_FILE = os.environ.get("LIVE_MODEL_FILE")  # read now, since each test's environment is emptied
KEY = "sk-fake-key-for-llama-server"
SYSTEM = "You answer briefly."
# With the most tokens that each reply may take. The second is cut short, and the third must still continue it.
QUESTIONS = {"What is the capital of France?": 12, "Describe that city.": 3, "Répète : « café crème ».": 12}


class Call(NamedTuple):
    prompt: int  # includes the cached tokens
    completion: int
    cached: int
    text: str


class LlamaServer:
    """A server for one test, so that its cache starts empty and its counters count only that test's calls."""

    def __init__(self, world):
        program, port = shutil.which("llama-server"), free_port()
        assert program and MODEL_FILE, "These tests need llama-server and a model. Run them with `make live`."
        self.url = f"http://127.0.0.1:{port}"
        argv = [program, "--model", MODEL_FILE, "--host", "127.0.0.1", "--port", str(port), "--api-key", KEY]
        argv += ["--threads", "1", "--parallel", "1", "--ctx-size", "1024", "--metrics"]
        env = world.env | {"OMP_NUM_THREADS": "1"}  # a BLAS library has threads of its own
        process = subprocess.Popen(argv, env=env, stdin=subprocess.DEVNULL, start_new_session=True)
        world.processes.append(process)
        eventually(lambda: process.poll() is not None or self.request("/health"), 300)
        assert process.poll() is None, "llama-server did not start. Its log is in the captured stderr."

    def request(self, path, body=None):
        data = json.dumps(body).encode() if body else None
        request = urllib.request.Request(self.url + path, data, {"Authorization": f"Bearer {KEY}"})
        with urllib.request.urlopen(request, timeout=60) as response:
            return response.read().decode()

    def prompt_size(self, history):
        messages = [{"role": "system", "content": SYSTEM}, *history]
        prompt = json.loads(self.request("/apply-template", {"messages": messages}))["prompt"]
        return len(json.loads(self.request("/tokenize", {"content": prompt, "add_special": True}))["tokens"])

    def tokens_so_far(self):
        """Those that it had to evaluate, which leaves out the cached ones, and those that it generated."""
        counters = dict(line.split() for line in self.request("/metrics").splitlines() if not line.startswith("#"))
        return int(counters["llamacpp:prompt_tokens_total"]), int(counters["llamacpp:tokens_predicted_total"])


def openai_client(url):
    return openai.OpenAI(base_url=f"{url}/v1", api_key=KEY, max_retries=0)


def chat_request(history, limit):
    messages = [{"role": "system", "content": SYSTEM}, *history]
    return {"model": "local", "messages": messages, "max_tokens": limit, "temperature": 0}


def chat_call(usage, text):
    return Call(usage.prompt_tokens, usage.completion_tokens, usage.prompt_tokens_details.cached_tokens, text)


def text_of(chunks):
    return "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices)


def chat(url, history, limit):
    with openai_client(url) as client:
        completion = client.chat.completions.create(**chat_request(history, limit))
    return chat_call(completion.usage, completion.choices[0].message.content)


def chat_streamed_with_usage(url, history, limit):
    request = chat_request(history, limit) | {"stream_options": {"include_usage": True}}
    with openai_client(url) as client:
        chunks = list(client.chat.completions.create(**request, stream=True))
    return chat_call(chunks[-1].usage, text_of(chunks))


def chat_streamed_without_usage(url, history, limit):
    with openai_client(url) as client:
        chunks = list(client.chat.completions.create(**chat_request(history, limit), stream=True))
    assert not any(chunk.usage for chunk in chunks), "this case is for counts that come only in `timings`"
    timings = chunks[-1].timings
    return Call(timings["prompt_n"] + timings["cache_n"], timings["predicted_n"], timings["cache_n"], text_of(chunks))


def messages(url, history, limit, *, streamed):
    request = {"model": "local", "system": SYSTEM, "messages": history, "max_tokens": limit}
    request["extra_body"] = {"temperature": 0}  # the SDK has no parameter for it
    with anthropic.Anthropic(base_url=url, api_key=KEY, max_retries=0) as client:
        if streamed:
            with client.messages.stream(**request) as stream:
                message = stream.get_final_message()
        else:
            message = client.messages.create(**request)
    usage, text = message.usage, "".join(block.text for block in message.content)
    cached = usage.cache_read_input_tokens
    return Call(usage.input_tokens + cached, usage.output_tokens, cached, text)


def responses(url, history, limit, *, streamed):
    # llama.cpp b9222 refuses an assistant's message that has no `type`.
    items = [{"type": "message", **message} for message in history]
    request = {"model": "local", "instructions": SYSTEM, "input": items, "max_output_tokens": limit, "temperature": 0}
    with openai_client(url) as client:
        if streamed:
            response = list(client.responses.create(**request, stream=True))[-1].response
        else:
            response = client.responses.create(**request)
    usage = response.usage
    return Call(usage.input_tokens, usage.output_tokens, usage.input_tokens_details.cached_tokens, response.output_text)


CLIENTS = {
    "chat": chat,
    "chat streamed with usage": chat_streamed_with_usage,
    "chat streamed without usage": chat_streamed_without_usage,
    "messages": partial(messages, streamed=False),
    "messages streamed": partial(messages, streamed=True),
    "responses": partial(responses, streamed=False),
    "responses streamed": partial(responses, streamed=True),
}


def converse(server, ask):
    """Each call as the SDK read it, once the server's own figures have confirmed its counts."""
    history, calls = [], []
    for question, limit in QUESTIONS.items():
        history.append({"role": "user", "content": question})
        evaluated_before, generated_before = server.tokens_so_far()
        call = ask(history, limit)
        evaluated, generated = server.tokens_so_far()
        prompt = server.prompt_size(history)
        counted = Call(prompt, generated - generated_before, prompt - (evaluated - evaluated_before), call.text)
        assert call == counted, "the reply disagrees with the server's own counters"
        history.append({"role": "assistant", "content": call.text})
        calls.append(call)
    return calls


def recorded(counts, text):
    return Call(counts.get("prompt_tokens"), counts.get("completion_tokens"), counts.get("cached_tokens"), text)


@pytest.mark.parametrize("client", CLIENTS)
def test_a_conversation_is_one_session_with_the_servers_tokens_and_text(world, client):
    server = LlamaServer(world)
    with world.gateway(server.url) as gateway:
        calls = converse(server, partial(CLIENTS[client], gateway.url))
    assert [call.cached > 0 for call in calls] == [False, True, True]
    assert all(call.text for call in calls)

    sessions = world.json("sessions")
    assert [session["turns"] for session in sessions] == [len(QUESTIONS)]
    shown = world.json("show", "last")
    assert [recorded(node, node.get("text")) for turn in shown["tree"] for node in turn["children"]] == calls
    assert shown["failed_calls"] == 0
    assert shown["prompt_tokens"] == sum(call.prompt for call in calls)
    assert shown["completion_tokens"] == sum(call.completion for call in calls)
    assert shown["cached_tokens"] == sum(call.cached for call in calls)

    steps = json.loads(world.run("export", "last", "--format", "atif").stdout)["steps"]
    assert [step["message"] for step in steps if step["source"] == "user"] == list(QUESTIONS)
    assert [recorded(step["metrics"], step["message"]) for step in steps if step["source"] == "agent"] == calls
