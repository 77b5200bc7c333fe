"""An agent, a wire API and an output format that relay has never heard of."""

from pathlib import Path

from relay.apis.base import BaseCodec
from relay.exporters.settings import OUTPUT_DIRECTORY
from relay.model import observations as seen
from relay.model.captures import Assembly
from relay.model.destination import Destination
from relay.model.messages import Reply, text_message
from relay.model.observations import Origin
from relay.model.usage import Usage
from relay.spec.adapter import Adapter
from relay.spec.agent import AgentSpec, Finding, SetUp
from relay.spec.api import ApiSpec, Provider
from relay.spec.exporter import Exporter, Feed
from relay.spec.launch import Plan
from relay.spec.output import FormatSpec, Offer
from relay.spec.rules import NAME, TEXT, harmless


class ToyAdapter(Adapter):
    name = "toy-agent"

    def read_hook(self, payload, run):
        said = payload.get("says")
        return [seen.TurnStarted(said) if said else seen.TurnEnded()], Origin(session=payload.get("chat", ""))


class ToyAgent(AgentSpec):
    name, command, title, install, example = "toy-agent", "toy", "Toy", "toy-get install toy", "play"
    settings = {"colour": harmless(NAME), "battery": NAME}
    hook_fields = {"chat": TEXT}

    def adapter(self):
        return ToyAdapter()

    def plan(self, invocation):
        environment = {"TOY_HOOK": invocation.forwarder("toy"), "TOY_SETTINGS": " ".join(invocation.settings.values())}
        return Plan([*invocation.command, *invocation.arguments], invocation.upstream, environment)

    def set_up(self, relay):
        return SetUp({"colour": "red"})

    def checks(self, checkup):
        yield Finding("toy colour", "ok", checkup.settings.get("colour", "none"))


class ToyProvider(Provider):
    name, default_url, calls, client_variable = "toyland", "https://toyland.test", "toy calls", "TOYLAND_URL"

    def owns_path(self, path):
        return path.startswith("/riddle/")

    def error_body(self, status, message):
        return {"oops": message}


class ToyCodec(BaseCodec):
    api, history_field = "riddles", "asks"

    def request_of(self, capture):
        request = super().request_of(capture)
        request.model = capture.target.rpartition("/")[2]
        return request

    def read_message(self, item):
        return (text_message("user", item["riddle"]),)

    def read_reply(self, body):
        if "solved" not in body:
            return None
        return Reply(text_message("assistant", body["solved"]), Usage(body["heard"], body["spoke"]))

    def assemble_events(self, events):
        return Assembly({}, finished=False)


class ToyApi(ApiSpec):
    name, provider = "riddles", ToyProvider()
    call_ending = "/riddle/.+"

    def codec(self):
        return ToyCodec()


def lines(trace):
    return [f"{call.model}: {call.reply.message.text}\n".encode() for call in trace.calls]


class ToyFeed(Feed):
    def advance(self, *, final):
        self.folder.mkdir(exist_ok=True)
        (self.folder / f"{self.trace.id}.txt").write_bytes(b"".join(lines(self.trace)))
        self.delivered = len(self.trace.events)


class ToyExporter(Exporter):
    def feed_for(self, trace, delivered):
        feed = ToyFeed(trace, delivered)
        feed.folder = Path(self.destination.where)
        return feed


class ToyFormat(FormatSpec):
    name, kinds = "diary", ("diary",)
    sections = {"diary": {"output_directory": OUTPUT_DIRECTORY, "lock": NAME}}
    offer = Offer("Keep a diary", False, "output_directory", "diary_dir", "diary")

    def destinations(self, sections, around):
        return [Destination("diary", sections["diary"]["output_directory"])]

    def exporter(self, destination, health):
        return ToyExporter(destination, health)

    def render(self, export):
        return lines(export.trace)
