"""The proxy route, with real clients. Every host is on loopback, behind the test's own proxy."""

import json
import os

import pytest
import trustme

from support.checks import everything_kept
from support.rig import only_trace, traces
from support.upstreams import RawServer, whole
from support.world import write

pytestmark = pytest.mark.slow
ASK = """import openai, sys
client = openai.OpenAI(api_key="fake", base_url=sys.argv[1], max_retries=0)
messages = [{"role": "user", "content": "Hi"}]
print(client.chat.completions.create(model="gpt-4o", messages=messages).choices[0].message.content)
"""
RAW = """import base64, os, socket, ssl, sys
from urllib.parse import urlsplit
proxy = urlsplit(os.environ["HTTPS_PROXY"])
def login(text=f"{proxy.username}:{proxy.password}"):
    return b"Proxy-Authorization: Basic %s\\r\\n" % base64.b64encode(text.encode())
def send(head):
    connection = socket.create_connection((proxy.hostname, proxy.port))
    connection.sendall(head + b"\\r\\n")
    return connection, connection.recv(9999).split()[1].decode()
def secure(host, *protocols):
    connection, status = send(b"CONNECT %s:443 HTTP/1.1\\r\\n" % host.encode() + login())
    context = ssl.create_default_context()
    context.verify_flags |= ssl.VERIFY_X509_STRICT
    protocols and context.set_alpn_protocols(protocols)
    return context.wrap_socket(connection, server_hostname=host)
def issuer(connection):
    return "relay" if "relay" in str(connection.getpeercert()["issuer"]) else "own"
"""


@pytest.fixture(autouse=True)
def behind_the_proxy(world, outside):
    world.env |= outside.variables


def run(world, source, *arguments, hosts=(), flags=(), **options):
    listed = [word for host in hosts for word in ("--record-host", host)]
    return world.run(
        "run", "--route", "proxy", *listed, *flags, "--", world.program("app", source), *arguments, **options
    )


def test_a_url_written_in_code_is_recorded_by_way_of_the_users_proxy_and_ca(world, outside, provider):
    outside.serve(provider, "llm.corp.test")
    done = run(world, ASK, "https://llm.corp.test/team/v1", hosts=["*.corp.test"])
    assert (done.stdout, outside.asked) == ("You said: Hi\n", ["llm.corp.test:443"])
    ((path, headers, _),) = provider.requests
    assert (path, headers["host"], "proxy-authorization" in headers) == (
        "/team/v1/chat/completions",
        "llm.corp.test",
        False,
    )
    (call,) = only_trace().calls
    assert (call.upstream, call.reply.usage.prompt) == ("https://llm.corp.test", 1000)


@pytest.mark.parametrize("bypass", ["", "corp.test", "*"])
def test_a_host_that_the_programs_variables_name_is_opened_even_on_this_machine(world, outside, provider, bypass):
    outside.serve(provider, "127.0.0.1")
    url = provider.url.replace("http", "https")
    assert run(world, ASK, url, env={"OPENAI_BASE_URL": url, "NO_PROXY": bypass}).stdout == "You said: Hi\n"
    assert (len(only_trace().calls), outside.asked) == (1, [])


def test_a_server_on_plain_http_is_recorded_when_it_is_named(world, provider):
    assert "nothing came to the proxy" in run(world, ASK, provider.url).stderr
    assert run(world, ASK, provider.url, hosts=[provider.url]).stdout == "You said: Hi\n"
    assert (len(provider.requests), len(only_trace().calls)) == (2, 1)


def test_an_unlisted_host_is_not_opened_and_the_summary_names_it(world, outside, provider):
    outside.serve(provider, "git.corp.test", "llm.corp.test")
    done = run(
        world, RAW + 'print(issuer(secure("git.corp.test")), issuer(secure("llm.corp.test")))', hosts=["llm.corp.test"]
    )
    assert done.stdout == "own relay\n"
    done = run(world, ASK, "https://git.corp.test/v1")
    assert (done.stdout, traces()) == ("You said: Hi\n", {})
    assert "git.corp.test passed unread" in done.stderr


@pytest.mark.parametrize("fault", ["another CA", "another host"])
def test_a_wrong_upstream_certificate_is_refused(world, outside, provider, fault):
    wrong = (
        outside.tls_for("llm.corp.test", ca=trustme.CA()) if fault == "another CA" else outside.tls_for("other.test")
    )
    outside.serve(provider, "llm.corp.test", tls=wrong)
    source = ASK.replace("print(", "try: print(") + "except openai.InternalServerError as error: print(error)"
    assert "CERTIFICATE_VERIFY_FAILED" in run(world, source, "https://llm.corp.test/v1", hosts=["llm.corp.test"]).stdout
    assert provider.requests == []


def test_a_stranger_without_the_credential_is_refused(world, outside, provider):
    outside.serve(provider, "llm.corp.test")
    source = (
        RAW
        + """
for request in (b"CONNECT llm.corp.test:443", b"CONNECT other.test:443", b"GET %s/" % sys.argv[1].encode()):
    for credential in (b"", login("relay:guess")):
        print(send(request + b" HTTP/1.1\\r\\nHost: x\\r\\n" + credential)[1])
"""
    )
    assert run(world, source, provider.url, hosts=["llm.corp.test"]).stdout.split() == ["407"] * 6
    assert outside.asked == []


def test_no_key_reaches_the_child_and_nothing_outlasts_the_run(world):
    source = """import json, os, pathlib
files = {path: pathlib.Path(path).read_text() for path in os.environ.values() if path.endswith(".pem")}
beside = [each.read_text() for each in pathlib.Path(os.environ["TMPDIR"]).rglob("*") if each.is_file()]
print(json.dumps([files, beside, dict(os.environ)]))"""
    (temporary := world.root / "tmp").mkdir()
    runs = [json.loads(run(world, source, env={"TMPDIR": str(temporary)}).stdout) for _ in range(2)]
    assert ("BEGIN CERTIFICATE" in str(runs), "PRIVATE KEY" in str(runs)) == (True, False)
    assert list(runs[0][0].values()) != list(runs[1][0].values())
    assert runs[0][2]["HTTPS_PROXY"].split("@")[0] != runs[1][2]["HTTPS_PROXY"].split("@")[0]
    assert ("OPENAI_BASE_URL" in runs[0][2], list(temporary.iterdir())) == (False, [])


def test_a_signed_call_passes_untouched_and_a_login_is_not_recorded(world, outside):
    host = "bedrock-runtime.corp.test"
    reply = {
        "output": {"message": {"role": "assistant", "content": [{"text": "Hello"}]}},
        "stopReason": "end_turn",
        "usage": {"inputTokens": 7, "outputTokens": 2, "totalTokens": 9},
    }
    server = outside.serve(outside.enter_context(RawServer(whole(json.dumps(reply).encode()))), host)
    source = f"""import boto3, httpx, json
client = boto3.client("bedrock-runtime", "us-east-1", aws_access_key_id="fake", aws_secret_access_key="fake")
def show(request, **_):
    print(json.dumps([request.url, dict(request.headers), request.body], default=bytes.decode))
client.meta.events.register("before-send", show)
messages = [{{"role": "user", "content": [{{"text": "Hi"}}]}}]
client.converse(modelId="arn:aws:bedrock:us-east-1:1:inference-profile/a.b:0", messages=messages)
httpx.post("https://{host}/oauth/token", data={{"refresh": "a-login-of-mine"}})
"""
    done = run(
        world, source, env={"AWS_ENDPOINT_URL_BEDROCK_RUNTIME": f"https://{host}", "AWS_EC2_METADATA_DISABLED": "true"}
    )
    url, headers, body = json.loads(done.stdout)
    got = server.received[0]
    assert (f"https://{got.header('host')}{got.line.split()[1]}", got.body.decode()) == (url, body)
    assert headers.items() <= dict(got.headers).items()
    assert [call.reply.usage.prompt for call in only_trace().calls] == [7]
    assert (len(server.received), "oauth" in done.stderr + everything_kept(world)) == (2, False)


def test_a_websocket_passes_and_is_counted_unless_its_client_falls_back(world, outside):
    def echo(_, connection):
        connection.sendall(b"HTTP/1.1 101 Switching Protocols\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n\r\n")
        connection.sendall(connection.recv(99).upper())
        return True

    outside.serve(outside.enter_context(RawServer(echo)), "llm.corp.test")
    source = (
        RAW
        + """
head = b"GET /v1/responses HTTP/1.1\\r\\nHost: llm.corp.test\\r\\nUpgrade: websocket\\r\\nConnection: Upgrade\\r\\n"
for more in (b"originator: codex_exec\\r\\nopenai-beta: responses_websockets=1\\r\\n", b""):
    connection = secure("llm.corp.test")
    connection.sendall(head + more + b"\\r\\n")
    print(connection.recv(9999).split()[1].decode())
connection.sendall(b"frame")
print(connection.recv(99).decode(), connection.recv(99))
"""
    )
    done = run(world, source, hosts=["llm.corp.test"])
    assert done.stdout.split() == ["426", "101", "FRAME", "b''"]
    assert "unrecorded WebSocket to llm.corp.test (1 time)" in done.stderr


def test_an_upgrade_brings_the_server_the_headers_that_its_connection_lists(world, outside):
    server = outside.enter_context(RawServer(whole(b"")))
    asked = {"connection": "Upgrade, HTTP2-Settings", "upgrade": "h2c", "http2-settings": "AAMAAABk"}
    outside.serve(server, "llm.corp.test")
    source = f'import httpx; httpx.get("https://llm.corp.test", headers={asked | {"proxy-connection": "close"}})'
    run(world, source, hosts=["llm.corp.test"])
    received = {name.lower(): value for name, value in server.received[0].headers}
    assert asked.items() <= received.items()
    assert "proxy-connection" not in received


def test_a_client_that_speaks_only_http2_is_tunnelled_and_counted(world, outside, provider):
    outside.serve(provider, "llm.corp.test")
    source = RAW + 'print(issuer(secure("llm.corp.test", "h2")), issuer(secure("llm.corp.test", "h2", "http/1.1")))'
    done = run(world, source, hosts=["llm.corp.test"])
    assert (done.stdout, "unrecorded connection to llm.corp.test (1 time)" in done.stderr) == ("own relay\n", True)


def test_a_budget_refuses_the_connections_that_it_cannot_see_into(world, outside, provider):
    outside.serve(provider, "llm.corp.test")
    source = (
        RAW
        + """
connection = secure("llm.corp.test")
connection.sendall(b"GET /live HTTP/1.1\\r\\nHost: a\\r\\nUpgrade: websocket\\r\\nConnection: Upgrade\\r\\n\\r\\n")
print(connection.recv(9999).split()[1].decode())
try: secure("llm.corp.test", "h2")
except OSError: print("closed")
"""
    )
    done = run(world, source, hosts=["llm.corp.test"], flags=["--max-calls", "9"])
    assert (done.stdout.split(), outside.asked) == (["426", "closed"], [])
    assert ("WebSockets refused" in done.stderr, "connections refused" in done.stderr) == (True, True)


def test_a_client_with_its_own_certificates_is_told_of(world, outside, provider):
    outside.serve(provider, "llm.corp.test")
    source = """import httpx, ssl, sys
try: httpx.get("https://llm.corp.test", verify=ssl.create_default_context(cafile=sys.argv[1]))
except httpx.ConnectError: pass"""
    assert "does not trust this run's CA" in run(world, source, outside.ca_file, hosts=["llm.corp.test"]).stderr


def test_a_large_download_is_tunnelled_whole(world, outside):
    data = os.urandom(20_000_000)
    outside.serve(outside.enter_context(RawServer(whole(data))), "files.corp.test")
    run(world, 'import httpx; open("got", "wb").write(httpx.get("https://files.corp.test", timeout=60).content)')
    assert (world.project / "got").read_bytes() == data


def test_a_flag_replaces_a_providers_own_host(world, provider, outside):
    run(world, ASK, "https://api.openai.com/v1", flags=["--openai-base-url", f"{provider.url}/mine/v1"])
    assert ([path for path, *_ in provider.requests], outside.asked) == (["/mine/v1/chat/completions"], [])


def test_the_dry_run_shows_all_of_it_but_the_credentials(world):
    shown = run(world, "", hosts=["llm.corp.test"], flags=["--dry-run", "--print"]).stdout
    wanted = (
        "HTTPS_PROXY=http://relay:[masked]@127.0.0.1:PORT",
        "llm.corp.test",
        "api.anthropic.com",
        "company-ca.pem",
    )
    assert [each for each in (*wanted, "NODE_EXTRA_CA_CERTS=", "proxy: http://127.0.0.1:") if each not in shown] == []
    assert "sesame" not in shown


def test_a_project_needs_trust_to_ask_for_it(world):
    world.project_config('route = "proxy"\nrecord_hosts = ["bank.test"]')
    done = world.run("run", "--dry-run", "--", "true")
    assert ("route:\n  base-url" in done.stdout, "relay trust" in done.stderr) == (True, True)
    world.run("trust", "--yes")
    assert "bank.test" in world.run("run", "--dry-run", "--", "true").stdout
    assert "route:\n  off" in world.run("run", "--dry-run", "--hooks-only", "--", "true").stdout


@pytest.mark.parametrize(
    ("flags", "variables", "cause"),
    [
        (["--route", "proxy", "--hooks-only"], {}, "not both"),
        (["--record-host", "a.test"], {}, "Add --route proxy"),
        (["--route", "proxy", "--record-host", "*"], {}, "must be a host"),
        (["--route", "proxy"], {"HTTPS_PROXY": "socks5://127.0.0.1:9"}, "HTTPS_PROXY names a SOCKS proxy"),
    ],
)
def test_what_cannot_work_is_refused_before_the_launch(world, flags, variables, cause):
    done = world.run("run", *flags, "--", "echo", "ran", code=1, env=variables)
    assert (done.stdout, cause in done.stderr) == ("", True)


def test_plain_http_to_other_hosts_is_streamed_and_a_dead_one_fails(world, provider):
    world.user_config("[gateway]\nmax_passthrough_body_bytes = 1000")
    source = (
        ASK
        + """import httpx
print(httpx.put(sys.argv[2] + "/up?x=1", content=bytes(5000)).text)
try: httpx.get("http://localhost:9")
except httpx.TransportError: print("down")
"""
    )
    with RawServer(whole(b"stored")) as own:
        done = run(world, source, provider.url, own.url, hosts=[provider.url])
    assert done.stdout.splitlines() == ["You said: Hi", "stored", "down"]
    (got,) = own.received
    assert (got.line, len(got.body), got.header("proxy-authorization")) == ("PUT /up?x=1 HTTP/1.1", 5000, None)
    assert f"passed unread {own.url}" in done.stderr


@pytest.mark.parametrize(
    ("config", "text", "variable"),
    [
        (".aws/config", "[default]\nca_bundle = {}", "AWS_CA_BUNDLE"),
        (".config/pip/pip.conf", "[global]\ncert = {}", "REQUESTS_CA_BUNDLE"),
        (None, "SSL_CERT_DIR", "SSL_CERT_FILE"),
        (None, "REQUESTS_CA_BUNDLE", "REQUESTS_CA_BUNDLE"),
    ],
)
def test_a_ca_that_our_variables_would_shadow_stays_trusted(world, outside, config, text, variable):
    world.env = {name: value for name, value in world.env.items() if value != outside.ca_file}
    if config:
        write(world.home / config, text.format(outside.ca_file))
    else:
        world.env[text] = str(write(world.root / "cas/0a1b2c3d.0", outside.ca.cert_pem.bytes()).parent)
    bundle = run(world, f'import os; print(open(os.environ["{variable}"]).read())').stdout
    assert outside.ca.cert_pem.bytes().decode().strip() in bundle


def test_a_configured_upstream_that_is_not_used_is_named(world):
    assert "does not use the configured openai_base_url" in run(world, "", flags=["--dry-run"]).stderr


def test_claudes_tools_keep_the_proxy_that_claude_itself_ignores(world, outside, provider):
    outside.serve(provider, "git.corp.test")
    world.env["ALL_PROXY"] = world.env.pop("HTTPS_PROXY")
    world.program("claude", RAW + 'print(issuer(secure("git.corp.test")))')
    assert (world.run("claude", "--route", "proxy").stdout, outside.asked) == ("own\n", ["git.corp.test:443"])
