"""One codec for each provider API, by the name that captures use."""

from relay.codecs.anthropic import AnthropicMessages
from relay.codecs.base import Codec
from relay.codecs.chat import ChatCompletions
from relay.codecs.responses import Responses

CODECS: dict[str, Codec] = {codec.api: codec for codec in (ChatCompletions(), AnthropicMessages(), Responses())}
