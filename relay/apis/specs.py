"""Describes the wire APIs. Every command loads this module, so it leaves their codecs until one is asked for."""

from typing import TYPE_CHECKING

from relay.apis.providers import ANTHROPIC, GEMINI, OPENAI
from relay.spec.api import ApiSpec
from relay.spec.kept import Kept

if TYPE_CHECKING:
    from relay.spec.codec import Codec

_KEPT_BY_OPENAI = Kept(
    headers=("openai-beta", "openai-processing-ms", "x-should-retry", "x-stainless-"), query=("api-version",)
)


class _Api(ApiSpec):
    def codec(self) -> "Codec":
        from relay.apis import chat, converse, gemini, invoke, messages, prompts, responses

        conversations = (chat.CHAT, responses.RESPONSES, messages.MESSAGES, gemini.GENERATE_CONTENT, converse.CONVERSE)
        others = (invoke.INVOKE, prompts.COMPLETIONS, prompts.EMBEDDINGS, prompts.IMAGES)
        return next(codec for codec in (*conversations, *others) if codec.api == self.name)


class Chat(_Api):
    name = "chat"
    provider = OPENAI
    paths = ("/v1/chat/completions", "/chat/completions")
    call_ending = "/chat/completions"
    # What servers of this API offer beside it.
    free_ending = (
        r"/(?:(?:de)?tokenize|apply-template|moderations|api/(?:show|pull|tags)|oauth/token"
        r"|(?:files|uploads|conversations|assistants|vector_stores|analytics-events)(?:/[^/]+){0,2}|traces/ingest)(?<!/completions)"
    )
    kept = _KEPT_BY_OPENAI


class Responses(_Api):
    name = "responses"
    provider = OPENAI
    paths = ("/v1/responses", "/responses")
    call_ending = "/responses(?:/compact)?"
    fetch_ending = "/responses/(?!input_tokens)[^/]+(?:/cancel)?"
    free_ending = "/responses/input_tokens"
    kept = _KEPT_BY_OPENAI


class Messages(_Api):
    name = "messages"
    provider = ANTHROPIC
    paths = ("/v1/messages",)
    call_ending = "/messages"
    free_ending = (
        r"/messages/count_tokens|/threads(?:/[^/]+/messages)?|/api/(?:event_logging|oauth|eval|claude_code)(?:/.*)?"
    )
    kept = Kept(headers=("anthropic-", "x-should-retry", "x-stainless-"), query=("beta",))


class Gemini(_Api):
    name = "gemini"
    provider = GEMINI
    call_ending = ":(?:streamG|g)enerateContent"
    # Besides counts of tokens, these are what Gemini CLI asks Code Assist about a Google login.
    free_ending = (
        ":(?:countTokens|computeTokens|loadCodeAssist|onboardUser|retrieveUserQuota|listExperiments"
        "|fetchAdminControls|recordCodeAssistMetrics|setCodeAssistGlobalUserSetting)"
    )
    kept = Kept(query=("alt",))


class Converse(_Api):
    name = "converse"
    call_ending = "/model/.+/converse(?:-stream)?"
    free_ending = "/model/.+/count-tokens"
    hosts = ("bedrock-runtime.*.amazonaws.com", "bedrock-runtime-fips.*.amazonaws.com", "bedrock-runtime.*.api.aws")
    host_variables = ("AWS_ENDPOINT_URL_BEDROCK_RUNTIME",)
    kept = Kept(headers=("x-amzn-bedrock-", "x-amzn-requestid", "x-amzn-errortype"))


class Invoke(_Api):
    name = "invoke"
    call_ending = "/model/.+/invoke(?:-with-response-stream)?|:(?:streamR|r)awPredict"
    free_ending = "/count-tokens:rawPredict"


class Completions(_Api):
    name = "completions"
    call_ending = "(?<!/chat)/completions|/v1/complete"


class Embeddings(_Api):
    name = "embeddings"
    call_ending = "/embeddings|:(?:embedContent|batchEmbedContents)|embedding[^/]*:predict"


class Images(_Api):
    name = "images"
    call_ending = "/images/(?:generations|edits|variations)|imagen[^/]*:predict"


SPECS = [Chat(), Responses(), Messages(), Gemini(), Converse(), Invoke(), Completions(), Embeddings(), Images()]
