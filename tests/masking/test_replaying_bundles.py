"""A bundle is masked on its way out, and must still play."""

import sys

import pytest

from relay.wrapper.setup.demo.provider import Answer
from support.agents import METADATA_ONLY
from support.world import write

pytestmark = pytest.mark.slow
APP = """
import openai
client = openai.OpenAI(default_headers={"x-nemo-relay-session-id": "app"})
messages = [{"role": "user", "content": "Greet ACME-123456."}]
print("".join(each.choices[0].delta.content or "" for each in
    client.chat.completions.create(model="gpt-4o", messages=messages, stream=True) if each.choices))
"""


def test_a_bundle_that_was_masked_anew_replays_and_one_without_content_is_refused(world, provider):
    provider.script = lambda _: Answer("Hello, ACME-123456.")
    command = (sys.executable, write(world.project / "app.py", APP))
    world.run("run", "--openai-base-url", provider.url, "--", *command, env={"OPENAI_API_KEY": "fake"})
    world.user_config("[[components]]\nkind = 'masking'\nconfig.patterns = ['ACME-\\d+']", "plugins.toml")
    world.run("export", "app", "-o", "masked.relay")
    world.run("export", "app", "-o", "bare.relay", "--metadata-only")
    world.user_config(METADATA_ONLY, "plugins.toml")
    assert world.run("replay", "masked.relay", "--yes", "--", *command).stdout == "Hello, [masked].\n"
    assert "metadata_only" in world.run("replay", "bare.relay", "--yes", "--", *command, code=1).stderr
