"""Points each provider's SDK at the gateway, unless the program may have meant another place."""

import contextlib
from collections.abc import Mapping
from pathlib import Path

from relay.apis.providers import ANTHROPIC
from relay.hooks.claude import settings as claude
from relay.hooks.common.settings import Dotenvs, read_dotenvs
from relay.masking.known_secrets import credentials_in
from relay.net.outbound import BASE_URL, BYPASS_VARIABLES, CA_VARIABLES, PROXY_VARIABLES, Network
from relay.spec.api import Provider
from relay.spec.launch import Invocation, Plan
from relay.util.jsonio import obj, parse_object, string

_KEY_VARIABLES = ("OPENAI_API_KEY", "ANTHROPIC_API_KEY", "GEMINI_API_KEY", "AZURE_OPENAI_API_KEY", "OPENROUTER_API_KEY")
_AWS_VARIABLES = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")


def plan(invocation: Invocation) -> Plan:
    result = Plan([*invocation.command, *invocation.arguments], invocation.upstream)
    result.hooks = "none: this program is recorded from its traffic"
    files = {path: values for path, values in read_dotenvs(result.argv).items() if values}
    result.dotenvs = list(files.values())
    result.credentials = [each for values in files.values() for each in credentials_in(values)]
    if invocation.proxy:
        _go_by_proxy(invocation, files, result)
    else:
        _go_by_base_urls(invocation, files, result)
    has_own_bypass = any(name in values for values in files.values() for name in BYPASS_VARIABLES)
    result.bypasses_proxy = bool(result.environment) or not has_own_bypass
    result.environment |= invocation.stand_in_keys(*_KEY_VARIABLES)
    if invocation.replay and invocation.replay.apis & {"converse", "invoke"}:
        # Its tools may need the user's own.
        has_login = any(map(invocation.environment.get, (*_AWS_VARIABLES, "AWS_PROFILE")))
        result.environment |= {} if has_login else invocation.stand_in_keys(*_AWS_VARIABLES)
    return result


def _go_by_proxy(invocation: Invocation, files: Dotenvs, result: Plan) -> None:
    doubt = _unseen_network(invocation, files)
    if doubt and "route" not in invocation.flagged:
        result.leave_alone("Model calls", doubt, "export that variable")
        return
    if doubt:
        result.notices.append(f"{doubt}, which the proxy route overrides. Export it, and relay will use it too.")
    # To open a host sends nothing there, so a file that may not be read can name one.
    names = invocation.proxy.url_variables if invocation.proxy else ()
    urls = [values[name] for values in files.values() for name in names if name in values]
    result.environment = invocation.proxied(result, Network(invocation.environment), urls)


def _go_by_base_urls(invocation: Invocation, files: Dotenvs, result: Plan) -> None:
    network, unasked = Network(invocation.environment), ""
    unseen = _unseen_network(invocation, files) if invocation.route == BASE_URL else ""
    for provider in invocation.providers:
        own = invocation.environment.get(provider.client_variable) or None
        url = provider.client_url(invocation.gateway_url, invocation.chained(provider, own), own)
        if not url:
            unasked += (
                f" {provider.calls} are recorded with --route proxy, or once --{provider.name}-base-url is given."
            )
        elif unseen and provider.key not in invocation.flagged:
            result.leave_alone(provider.calls, unseen, "export that variable")
        elif invocation.reroutes(result, provider, own, network, _other_place(invocation, provider, files)):
            result.environment[provider.client_variable] = url
    if result.environment:
        result.if_silent = (
            f"the program made no model call, or it ignores {' and '.join(result.environment)}. "
            f"--route proxy also records a URL that is written in its code.{unasked}"
        )
    else:
        result.if_silent = "the program's traffic was left alone."
    if ANTHROPIC.client_variable in result.environment and not (
        ANTHROPIC.key in invocation.flagged or invocation.replay
    ):
        _keep_managed_settings(invocation, result)


def _keep_managed_settings(invocation: Invocation, result: Plan) -> None:
    """The program may start Claude Code, which fetches no managed settings under a third party's URL."""
    user_files = claude.UserFiles()
    layers = [*user_files.saved(invocation.environment, []), *claude.managed_settings()]
    environment = {**invocation.environment, **claude.variables_in(layers)}
    if claude.speaks_to_anthropic(environment) and user_files.may_be_managed(environment):
        result.refused_clients[claude.USER_AGENT] = (
            "this request from Claude Code was not sent, since relay's base URL switches off your organisation's "
            "managed settings. To keep them, pass --route proxy."
        )


def _other_place(invocation: Invocation, provider: Provider, files: Dotenvs) -> str:
    """Explain why our variable could send the program's calls where it did not mean them to go."""
    environment = invocation.environment
    own = environment.get(provider.client_variable)
    upstream = (invocation.chained(provider, own) or provider.default_url).rstrip("/")
    # With its own variable set, the program already chooses between that and the others, and will do so with ours.
    names = () if own else (provider.client_variable, *provider.rival_variables)
    for name in names:
        sources = {"the environment": environment} | {str(path): values for path, values in files.items()}
        for source, values in sources.items():
            if values.get(name, "").rstrip("/") not in ("", upstream):
                return f"{source} sets {name}"
    return _profile_with_another_url(environment, upstream) if provider is ANTHROPIC and not own else ""


def _profile_with_another_url(environment: Mapping[str, str], upstream: str) -> str:
    """Anthropic's SDKs let our variable beat a profile's `base_url`, and a program may choose any profile in code."""
    folder = Path(environment.get("ANTHROPIC_CONFIG_DIR") or Path.home() / ".config/anthropic")
    for path in sorted(folder.glob("configs/*.json")):
        with contextlib.suppress(OSError):
            if string(obj(parse_object(path.read_bytes())).get("base_url")).rstrip("/") not in ("", upstream):
                return f"{path} sets base_url"
    return ""


def _unseen_network(invocation: Invocation, files: Dotenvs) -> str:
    exported = {name.upper() for name, value in invocation.environment.items() if value}
    has_proxy = bool(exported.intersection(PROXY_VARIABLES))
    for path, values in files.items():
        for name in (*PROXY_VARIABLES, *CA_VARIABLES, *(BYPASS_VARIABLES if has_proxy else ())):
            if name in values and name.upper() not in exported:
                return f"{path} sets {name}"
    return ""
