"""Replays and forks of programs that leave their history with the provider."""

import sys

import pytest

from relay.wrapper.setup.demo.provider import Answer
from support.world import write

pytestmark = pytest.mark.slow
PROGRAMS = {
    "messages": """
import os, sys, anthropic
client, thread, history = anthropic.Anthropic(), {"type": "create"}, []
for prompt in sys.argv[1:]:
    history += [{"role": "user", "content": [{"type": "text", "text": prompt, "cache_control": {"type": "ephemeral"}}]}]
    given = {"messages": history} if os.environ.get("WHOLE") else {"messages": history[-1:], "thread": thread}
    reply = client.beta.messages.create(model="m", max_tokens=9, **given)
    history += [{"role": "assistant", "content": reply.content[0].text}]
    thread = {"type": "continue", "previous_message_id": reply.id}
    print(reply.content[0].text)
""",
    "responses": """
import os, sys, openai
client, chain, history = openai.OpenAI(), {}, []
for prompt in sys.argv[1:]:
    history += [{"role": "user", "content": prompt}]
    given = {"input": history} if os.environ.get("WHOLE") else {"input": prompt, **chain}
    reply = client.responses.create(model="m", **given)
    history += [{"role": "assistant", "content": reply.output_text}]
    chain = {"previous_response_id": reply.id}
    print(reply.output_text)
""",
}


@pytest.mark.parametrize("api", PROGRAMS)
def test_a_chain_is_replayed_in_either_form_and_a_fork_is_given_its_history(world, provider, api):
    provider.script = lambda request: Answer(request.history[-1].text.upper())
    world.env |= {"OPENAI_API_KEY": "fake", "ANTHROPIC_API_KEY": "fake"}
    upstream = ("--openai-base-url", provider.url, "--anthropic-base-url", provider.url)
    write(world.project / "app.py", PROGRAMS[api])
    world.run("run", *upstream, "--", sys.executable, "app.py", "a", "b", "c", "d")
    replay = ("replay", world.json("show")["id"], "--yes")
    provider.requests.clear()
    assert world.run(*replay, "--strict").stdout == "A\nB\nC\nD\n"
    assert world.run(*replay, "--strict", env={"WHOLE": "1"}).stdout == "A\nB\nC\nD\n"
    assert world.run(*replay, *upstream, "--fork-at", "3").stdout == "A\nB\nC\nD\n"
    first, second = (request for _, _, request in provider.requests)
    assert ([each.text for each in first.history], first.previous_response) == (["a", "A", "b", "B", "c"], "")
    assert ([each.text for each in second.history], second.previous_response[-2:]) == (["d"], "_5")
    assert (world.json("show")["turns"], world.json("show")["model_calls"]) == (4, 4)
