"""What the tests of OTLP backends share."""

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from support.rig import Rig, user


def send_to(world, url, more=""):
    section = f'openinference = {{enabled = true, endpoint = "{url}"{more}}}'
    world.user_config(f'[[components]]\nkind = "observability"\n[components.config]\n{section}', "plugins.toml")


def record_calls(number=1, text="Hi"):
    """Two spans for each. Returns the rig, once it has exited."""
    with Rig() as rig:
        for each in range(number):
            rig.call([user(f"{text} {each}")], "Hello")
    return rig


def spans_in(*bodies):
    requests = map(ExportTraceServiceRequest.FromString, bodies)
    return [span for request in requests for span in request.resource_spans[0].scope_spans[0].spans]


def cause_of(rig):
    (problem,) = rig.problems.values()
    return problem["cause"]


def pending(rig):
    return sum(rig.recorder.runner.undelivered.values())
