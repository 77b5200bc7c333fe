"""Tells which company a key or a model plainly belongs to."""

import base64
import re
from typing import NamedTuple

from relay.net.addresses import host_of
from relay.util.jsonio import parse_object

_NEVER = r"(?!)"


class Vendor(NamedTuple):
    """A company that serves models. Each field but the title is a regular expression."""

    title: str
    name: str  # as it appears in the company's URLs, and in the variables that hold its keys
    keys: str = _NEVER  # whole keys, of a shape that nobody else issues
    models: str = _NEVER  # how the names of its own models begin
    common_keys: str = _NEVER  # its keys too, of a shape that others also issue


PROVIDERS = {  # by Provider.name
    "openai": Vendor(
        "OpenAI",
        "openai|chatgpt",
        r"sk-(?:proj|svcacct|admin|service|None)-.+|sk-.*T3BlbkFJ.*|ek_\w+",
        r"ft:|gpt-(?!oss)|chatgpt-|o\d|codex-|davinci|babbage|text-embedding-(?:3|ada)|dall-e|sora-",
    ),
    "anthropic": Vendor("Anthropic", "anthropic|claude", r"sk-ant-.+", r"claude-"),
    "gemini": Vendor("Google", "gemini|google", r"AIza.+|AQ\..+|ya29\..+", r"gemini-|gemma-\d|imagen-|veo-"),
}
_OTHERS = (
    Vendor("Azure", "azure", r"\w{52}JQQJ99\w{26}"),
    Vendor("Amazon Bedrock", "bedrock|aws(?![a-z])", r"ABSK\S{40,}|bedrock-api-key-.+"),
    Vendor("Arcee", "arcee"),
    Vendor("Baseten", "baseten"),
    Vendor("Cerebras", "cerebras", r"csk-\w{30,}"),
    Vendor("Cohere", "cohere", models=r"command\b", common_keys=r"[A-Za-z0-9]{40}"),
    Vendor("Alibaba", "dashscope|aliyun|qwen", models="qw", common_keys=r"sk-[0-9a-f]{32}"),
    Vendor("DeepInfra", "deepinfra"),
    Vendor("DeepSeek", "deepseek", models="deepseek", common_keys=r"sk-[0-9a-f]{32}"),
    Vendor("Fireworks", "fireworks", r"fw_\w{20,}"),
    Vendor("GitHub", r"github|copilot|models\.inference\.ai", r"gh[pousr]_\w{30,}|github_pat_\w+"),
    Vendor("Groq", "groq", r"gsk_\w+"),
    Vendor("Hugging Face", "huggingface|hf_token", r"hf_\w{30,}"),
    Vendor("Hyperbolic", "hyperbolic"),
    Vendor("MiniMax", "minimax", models="minimax", common_keys=r"eyJ.+|sk-(?:api|cp)-.+"),
    Vendor("Mistral", "mistral", models=r"\w+[sx]tral", common_keys=r"[A-Za-z0-9]{32}"),
    Vendor("Moonshot", "moonshot|kimi", r"sk-kimi-.+", "kimi|moonshot", r"sk-[A-Za-z0-9]{48}"),
    Vendor("Nebius", "nebius"),
    Vendor("Nous", "nous"),
    Vendor("Novita", "novita"),
    Vendor("NVIDIA", "nvidia", r"nvapi-.+"),
    Vendor("OpenRouter", "openrouter", r"sk-or-.+"),
    Vendor("Perplexity", "perplexity|pplx", r"pplx-\w+", "sonar"),
    Vendor("SambaNova", "sambanova"),
    Vendor("SiliconFlow", "siliconflow", common_keys=r"sk-[a-z]{48}"),
    Vendor("StepFun", "stepfun"),
    Vendor("Together", "together", r"tgp_v\d_.+"),
    Vendor("Upstage", "upstage"),
    Vendor("Vercel", "vercel", r"vck_\w+"),
    Vendor("xAI", r"x\.?ai(?![a-z])", r"xai-\w+", "grok"),
    Vendor("Z.ai", r"z\.?ai(?![a-z])|zhipu|bigmodel", r"[0-9a-f]{32}\.[A-Za-z0-9]{16}", "glm"),
)
_VENDORS = (*PROVIDERS.values(), *_OTHERS)
# Open weights, a router's "maker/model", Ollama's "name:tag", a count of parameters, or a local file.
_HOSTED_ELSEWHERE = re.compile(r"llama|gpt-oss|^phi-?\d|nemotron|granite|local|[/:]|\db\b|\.gguf$")


def issuer_of(key: str, model: str = "", url: str = "") -> Vendor | None:
    """Return who issued a key. A common shape counts only at that company's URL, or beside one of its models."""
    sure = [vendor for vendor in _VENDORS if re.fullmatch(vendor.keys, key)]
    possible = [vendor for vendor in _VENDORS if re.fullmatch(vendor.common_keys, key)]
    by_url = [vendor for vendor in possible if is_named_in(vendor, url)]
    by_model = [vendor for vendor in possible if _makes(vendor, model)]
    return next(iter([*sure, *by_url, *by_model]), None) or _signer_of(key)


def _signer_of(key: str) -> Vendor | None:
    """Return the issuer that a login's JSON Web Token names."""
    if not (key.startswith("eyJ") and key.count(".") == 2):
        return None
    try:
        claims = parse_object(base64.urlsafe_b64decode(key.split(".")[1] + "==")) or {}
    except ValueError:
        return None
    return PROVIDERS["openai"] if host_of(str(claims.get("iss"))).endswith(".openai.com") else None


def _makes(vendor: Vendor, model: str) -> bool:
    return re.match(vendor.models, model.lower()) is not None


def is_served_by_others(vendor: Vendor, model: str) -> bool:
    """Tell whether a model is known not to be this vendor's. An unknown name may be the vendor's newest."""
    model = model.removeprefix("models/")  # as Google writes each of its own
    if _makes(vendor, model.rpartition("/")[2]):
        return False
    return bool(_HOSTED_ELSEWHERE.search(model.lower())) or any(_makes(other, model) for other in _VENDORS)


def is_named_in(vendor: Vendor, text: str) -> bool:
    """Tell whether a URL, or the name of a variable, names this vendor."""
    return re.search(f"(?<![a-z])(?:{vendor.name})", text.lower()) is not None


def owner_of_variable(name: str) -> Vendor | None:
    """Return the vendor that a variable is named for. A provider's own says nothing: people keep any key in it."""
    if re.search("gateway|proxy|litellm", name.lower()):  # as in AZURE_GATEWAY_KEY, which says only where it runs
        return None
    return next((vendor for vendor in _OTHERS if is_named_in(vendor, name)), None)
