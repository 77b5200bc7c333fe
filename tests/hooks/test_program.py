"""A program's traffic is left alone wherever it may be meant for another place."""

import sys

import pytest

from support.rig import traces
from support.upstreams import RawServer, whole
from support.world import write

APP = """import dotenv, openai
dotenv.load_dotenv()
messages = [{"role": "user", "content": "Hi"}]
print(openai.OpenAI(api_key="company").chat.completions.create(model="m", messages=messages).choices[0].message.content)
"""


def rerouted(world, *arguments, flags=(), **options):
    done = world.run("run", "--dry-run", *flags, "--", "true", *arguments, **options)
    return [name for name in ("OPENAI", "ANTHROPIC") if f"  {name}_BASE_URL=" in done.stdout], done.stderr


def test_a_base_url_in_dotenv_is_not_shadowed(world, provider):
    write(world.project / ".env", f"OPENAI_BASE_URL={provider.url}/v1\n")
    app = write(world.project / "app.py", APP)
    with RawServer(whole(b"{}", 400)) as fallback:
        world.env["NEMO_RELAY_OPENAI_BASE_URL"] = fallback.url
        done = world.run("run", "--", sys.executable, app)
        assert (done.stdout, traces()) == ("You said: Hi\n", {})
        assert f"{world.project}/.env sets OPENAI_BASE_URL" in done.stderr
        for mend in (["--route", "proxy"], ["--openai-base-url", f"{provider.url}/v1"]):
            assert world.run("run", *mend, "--", sys.executable, app).stdout == "You said: Hi\n"
    assert (fallback.received, len(traces())) == ([], 2)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (".env", "export OPENAI_BASE_URL='https://corp.test/v1'  # ours"),
        (".env", "\ufeffOPENAI_BASE_URL = https://corp.test\r\n"),
        (".env", "OPENAI_BASE_URL=https://corp.test\n".encode("utf-16")),
        (".env", b"# caf\xe9\nnot a setting\nOPENAI_API_BASE=https://corp.test"),
        (".env", "OPENAI_BASE_URL=${SET_ELSEWHERE}"),
        (".env", "OPENAI_BASE_URL: https://corp.test"),
        (".env.local", "AZURE_OPENAI_ENDPOINT=https://corp.test"),
        ("../.env", "OPENAI_BASE_URL=https://corp.test"),
        ("config/own", "OPENAI_BASE_URL=https://corp.test"),
        ("services/api/.env", "OPENAI_BASE_URL=https://corp.test"),
        ("src/.env", "OPENAI_BASE_URL=https://corp.test"),
    ],
)
def test_any_file_that_a_loader_may_read_counts_and_is_never_followed(world, name, text):
    write(world.project / name, text)
    names, said = rerouted(world, "--env-file=config/own", write(world.project / "src/app.py", ""))
    assert (names, "--route proxy" in said, said.count("\n")) == (["ANTHROPIC"], True, 1)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (".env", "OPENAI_API_KEY=fake\n# OPENAI_BASE_URL=https://corp.test\nANTHROPIC_BASE_URL="),
        (".env", "OPENAI_BASE_URL=http://127.0.0.1:9/"),
        (".env.example", "OPENAI_BASE_URL=https://corp.test"),
    ],
)
def test_a_file_that_names_no_other_place_changes_nothing(world, name, text):
    write(world.project / name, text)
    assert rerouted(world) == (["OPENAI", "ANTHROPIC"], "")


@pytest.mark.parametrize("name", ["AZURE_OPENAI_ENDPOINT", "OPENAI_API_BASE"])
def test_only_a_flag_overrides_a_rival_variable(world, name):
    world.env[name] = "https://corp.test"
    assert rerouted(world)[0] == ["ANTHROPIC"]
    assert rerouted(world, flags=["--openai-base-url", "https://corp.test"]) == (["OPENAI", "ANTHROPIC"], "")


def test_a_proxy_that_only_dotenv_names_is_not_bypassed(world):
    write(world.project / ".env", "HTTPS_PROXY=http://proxy.corp.test:3128")
    assert rerouted(world)[0] == []
    assert rerouted(world, env={"https_proxy": "http://proxy.corp.test:3128"})[0] == ["OPENAI", "ANTHROPIC"]


def test_no_proxy_in_dotenv_is_not_shadowed(world):
    write(world.project / ".env", "NO_PROXY=llm.corp.test")
    assert rerouted(world)[0] == ["OPENAI", "ANTHROPIC"]
    done = world.run("run", "--", "env", env={"HTTP_PROXY": "http://proxy.corp.test"})
    assert ("NO_PROXY" in done.stdout, "\nOPENAI_BASE_URL" in done.stdout) == (False, False)
    assert "export that variable" in done.stderr


def test_the_dotenv_beside_a_module_counts(world):
    write(world.project / "a/b/c/main.py", "")
    write(world.project / "a/b/c/.env", "OPENAI_BASE_URL=https://corp.test")
    assert (rerouted(world)[0], rerouted(world, "a.b.c.main:app")[0]) == (["OPENAI", "ANTHROPIC"], ["ANTHROPIC"])


def test_traffic_for_a_socks_proxy_is_left_to_the_program(world):
    names, said = rerouted(world, env={"ALL_PROXY": "socks5://127.0.0.1:9", "OPENAI_BASE_URL": "https://corp.test/v1"})
    assert (names, "ALL_PROXY names a SOCKS proxy" in said) == (["ANTHROPIC"], True)
