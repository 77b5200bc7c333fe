"""`relay hook-forward AGENT`: posts a hook from stdin to the gateway, and prints the reply.

Agents wait for this process four times in a tool round, so it imports only what the interpreter has built in.
They read exit code 2 as "block" and may put stdout in the model's context, so a failure uses neither, unless it is to
deny a tool call.
"""

import _signal  # type: ignore[import-not-found]
import _socket
import os
import sys

DEFAULT_URL = "http://127.0.0.1:4040"
USAGE = """Usage: relay hook-forward AGENT [OPTIONS]

  Post a hook payload from stdin to the gateway and print the reply. AGENT is
  one of those that relay agents lists.

Options:
  --gateway-url URL        Used unless NEMO_RELAY_GATEWAY_URL is set.
                           [default: http://127.0.0.1:4040]
  --fail-closed            Exit 1 on a failure, instead of 0.
  --deny-on-failure        For the hook before a tool call: wait up to 20 s, and
                           deny the call on a failure, with exit code 2.
  --session-metadata JSON  An object to record with the session.
  --profile NAME           A label to record with the session.
  --gateway-mode MODE      hook-only, passthrough or required; recorded likewise.
  --conversation-id ID     Model calls that carry this id join the hook's session.
"""
_DEADLINE_SECONDS = 1.7  # leaves time to start and exit within 2 s
_DECISION_SECONDS = 20  # a gateway that is only busy must not cost the agent its tool call
_DENY = "--deny-on-failure"
_HEADERS = {
    "--session-metadata": "session-metadata",
    "--profile": "config-profile",
    "--gateway-mode": "gateway-mode",
    "--conversation-id": "conversation-id",
}


def main(arguments: list[str]) -> int:
    if "--help" in arguments or "-h" in arguments:
        sys.stdout.write(USAGE)
        return 0
    must_deny = _DENY in arguments
    _signal.signal(_signal.SIGALRM, _time_out)
    _signal.setitimer(_signal.ITIMER_REAL, _DECISION_SECONDS if must_deny else _DEADLINE_SECONDS)
    try:
        agent, options = _parse(arguments)
        payload = sys.stdin.buffer.read()
        if _is_guarded_hermes_tool(agent, payload):
            must_deny = True
            _signal.setitimer(_signal.ITIMER_REAL, _DECISION_SECONDS)
        reply = _forward(agent, options, _with_first_session(payload) if agent == "hermes" else payload)
        _signal.setitimer(_signal.ITIMER_REAL, 0)
        os.write(1, reply + b"\n")
    except BaseException as error:
        _signal.setitimer(_signal.ITIMER_REAL, 0)
        cause = str(error) or type(error).__name__
        if must_deny:
            return _deny(cause)
        sys.stderr.write(f"relay hook-forward: {cause}\n")
        return int("--fail-closed" in arguments)
    return 0


def _is_guarded_hermes_tool(agent: str, payload: bytes) -> bool:
    """Hermes keeps one hook command for every event and every run, so a variable stands in for the option."""
    if agent != "hermes" or os.environ.get("NEMO_RELAY_GATE") != "closed" or b'"pre_tool_call"' not in payload:
        return False
    import json

    return bool(json.loads(payload).get("hook_event_name") == "pre_tool_call")


def _with_first_session(payload: bytes) -> bytes:
    """Add what Hermes's plugin adds. That takes heavy imports, so the hooks of each tool round are spared."""
    if not any(event in payload[:60] for event in (b"pre_llm_call", b"pre_auxiliary_call", b"on_session_finalize")):
        return payload
    import json
    from pathlib import Path

    from relay.hooks.hermes.plugin import with_first_session

    home = Path(os.environ.get("HERMES_HOME") or Path.home() / ".hermes")
    try:
        hook = with_first_session(json.loads(payload), home)
    except (ValueError, AttributeError):  # The gateway says what is wrong with it.
        return payload
    return json.dumps(hook).encode() if "first_session_id" in hook else payload


def _deny(cause: str) -> int:
    """Claude Code and Codex go by the exit code and stderr. Hermes and Gemini CLI go by stdout."""
    import json

    reason = f"Denied by relay: this call could not be checked against the user's policy: {cause}"
    sys.stdout.write(json.dumps({"decision": "block", "reason": reason}) + "\n")
    sys.stderr.write(reason + "\n")
    return 2


def _time_out(*_: object) -> None:
    raise TimeoutError("timed out")


def _parse(arguments: list[str]) -> tuple[str, dict[str, str]]:
    agents, options, rest = [], {}, iter(arguments)
    for argument in rest:
        name, equals, value = argument.partition("=")
        if name in _HEADERS or name == "--gateway-url":
            options[name] = value if equals else next(rest, "")
            if not options[name]:
                raise ValueError(f"{name} needs a value")
        elif not argument.startswith("-"):
            agents.append(argument)
        elif argument not in ("--fail-closed", _DENY):
            raise ValueError(f"unknown option {name}; see relay hook-forward --help")
    if len(agents) != 1 or not agents[0].replace("-", "").isalnum():
        raise ValueError("name one agent; relay agents lists them")
    if options.get("--gateway-mode", "required") not in ("hook-only", "passthrough", "required"):
        raise ValueError("--gateway-mode must be hook-only, passthrough or required")
    if "--session-metadata" in options:
        import json

        try:
            options["--session-metadata"] = json.dumps({**json.loads(options["--session-metadata"])})
        except (ValueError, TypeError):
            raise ValueError("--session-metadata must be a JSON object") from None
    return agents[0], options


def _forward(agent: str, options: dict[str, str], payload: bytes) -> bytes:
    url = os.environ.get("NEMO_RELAY_GATEWAY_URL") or options.get("--gateway-url") or DEFAULT_URL
    if not url.startswith("http://"):
        raise ValueError(f"the gateway's address must start with http://, unlike {url}")
    authority, _, prefix = url[7:].partition("/")
    own = {header: options[name] for name, header in _HEADERS.items() if name in options}
    own |= {"hook-source": "command", "token": os.environ.get("NEMO_RELAY_GATEWAY_TOKEN", "")}
    payload = payload or b"{}"
    head = [
        f"POST {f'/{prefix}'.rstrip('/')}/hooks/{agent} HTTP/1.0",
        f"Host: {authority}",
        "Content-Type: application/json",
        f"Content-Length: {len(payload)}",
        *(f"x-nemo-relay-{name}: {' '.join(value.splitlines())}" for name, value in own.items() if value),
    ]
    try:
        answer = _exchange(authority, "\r\n".join(head).encode() + b"\r\n\r\n" + payload)
    except OSError as error:
        raise OSError(f"no answer from the gateway at {url}: {error.strerror or error}. Is relay running?") from None
    status, body = answer[9:12], answer.partition(b"\r\n\r\n")[2].strip()
    if not (status.startswith(b"2") and body[:1] in (b"{", b"")):
        raise ValueError(f"{url} answered {status.decode(errors='replace')}: {body[:500].decode(errors='replace')}")
    return body


def _exchange(authority: str, request: bytes) -> bytes:
    host, colon, port = authority.rpartition(":")
    if not (colon and port.isdecimal()):
        host, port = authority, "80"
    # As bytes, since a str would import the idna codec.
    addresses = _socket.getaddrinfo(host.strip("[]").encode(), int(port), 0, _socket.SOCK_STREAM)
    for family, kind, _, _, address in addresses:
        connection = _socket.socket(family, kind)
        if not (code := connection.connect_ex(address)):
            break
    else:
        raise OSError(code, os.strerror(code))
    try:  # noqa: SIM105 (contextlib is slow to import)
        connection.sendall(request)
    except ConnectionError:
        pass  # the gateway may have refused it early, and said why
    answer = b""
    while part := connection.recv(65536):
        answer += part
        head, _, body = answer.lower().partition(b"\r\n\r\n")
        if body and b"\r\ncontent-length: %d\r\n" % len(body) in head + b"\r\n":
            break
    return answer
