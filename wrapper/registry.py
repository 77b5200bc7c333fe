"""Lists every agent, wire API and output format. A new one is a module or a folder, and a row here."""

from relay.spec.registry import Registry

REGISTRY = Registry(
    agent_rows=[
        "relay.hooks.hermes",
        "relay.hooks.claude",
        "relay.hooks.codex",
        "relay.hooks.opencode",
        "relay.hooks.gemini",
    ],
    api_rows=["relay.apis.specs"],
    format_rows=["relay.exporters.specs"],
    program_row="relay.hooks.program",
)
