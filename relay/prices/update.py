"""Fetches newer price data when the user asks, checks it and keeps it."""

import re
from datetime import UTC, datetime
from pathlib import Path

import genai_prices
import httpx2
from genai_prices import data_snapshot
from genai_prices.update_prices import DEFAULT_UPDATE_URL

from relay import __version__
from relay.net.addresses import without_credentials
from relay.net.outbound import Network
from relay.prices.catalogue import parse_prices
from relay.prices.source import Update, package_version, update_path
from relay.util.clock import now
from relay.util.errors import RelayError
from relay.util.files import decode_text, make_folder, write_atomically
from relay.util.jsonio import dumps

_LARGEST = 32 << 20  # about twenty times what genai-prices holds


def update_prices(origin: str | None) -> int:
    """Keep new price data, and return how many models it has. On any fault, the prices in force stay."""
    origin = origin or DEFAULT_UPDATE_URL
    is_url = origin.lower().startswith(("http://", "https://"))
    name = without_credentials(origin) if is_url else str(Path(origin).expanduser().absolute())
    try:
        data = _download(origin) if is_url else _read(Path(name))
        if len(data) > _LARGEST:
            raise ValueError(f"it is larger than {_LARGEST >> 20} MiB")
        text = decode_text(data)
        models = _checked_models(parse_prices(text))
    except (httpx2.HTTPError, httpx2.InvalidURL, OSError, ImportError) as error:
        cause = getattr(error, "strerror", None) or str(error) or type(error).__name__
        raise RelayError(
            f"cannot get prices from {name}: {cause}. Nothing changed; --from names another source."
        ) from None
    except (ValueError, re.error) as error:
        cause = " ".join(str(error).split())[:200]
        raise RelayError(f"{name} is not price data in genai-prices' JSON format: {cause}. Nothing changed.") from None
    make_folder(update_path().parent)
    write_atomically(update_path(), [dumps(Update(name, now(), package_version())._asdict()), b"\n", text.encode()])
    return models


def _read(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_LARGEST + 1)


def _download(url: str) -> bytes:
    headers, data = {"User-Agent": f"relay/{__version__}"}, bytearray()
    client = httpx2.Client(
        verify=Network().tls_context(),
        proxy=Network().proxy_for(url),
        trust_env=False,
        follow_redirects=True,
        timeout=30,
    )
    with client, client.stream("GET", url, headers=headers) as response:
        if response.status_code != 200:
            raise OSError(f"HTTP {response.status_code} {response.reason_phrase}")
        for part in response.iter_bytes():
            data += part
            if len(data) > _LARGEST:
                break
    return bytes(data)


def _checked_models(snapshot: data_snapshot.DataSnapshot) -> int:
    """Use every model once, since only then does genai-prices check its rates and patterns."""
    models = [model for provider in snapshot.providers for model in provider.models]
    if not models:
        raise ValueError("it lists no model")
    data_snapshot.set_custom_snapshot(snapshot)  # for its units
    for provider in snapshot.providers:
        re.compile(provider.api_pattern)
        for clause in (provider.model_match, provider.provider_match, *(model.match for model in provider.models)):
            _check_patterns(clause)
    for model in models:
        try:
            model.get_prices(datetime.now(UTC)).calc_price(genai_prices.Usage(input_tokens=1, output_tokens=1))
        except (ValueError, LookupError) as error:
            raise ValueError(f"{model.id}: {error}") from None
    return len(models)


def _check_patterns(clause: object) -> None:
    re.compile(getattr(clause, "regex", ""))
    for inner in (*getattr(clause, "or_", ()), *getattr(clause, "and_", ())):
        _check_patterns(inner)
