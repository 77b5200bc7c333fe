"""What many sessions could have saved, and where one session's tokens went."""

import pytest

from support.rig import DECEMBER_2026, Rig
from support.working import Working, schema

READ, WRITE = 0.3e-6, 3.75e-6  # dollars a token of Sonnet's cache


def savings(world, *filters):
    return {each["kind"]: each for each in world.json("explain", *filters or ("--since", "2026-01-01"))["savings"]}


def work(agent, steps):
    for step in range(steps):
        agent.run(f"echo {step}", str(step))
    return agent.answer()


def test_a_server_that_no_session_calls_costs_its_schemas_in_every_call(world):
    tools = ["Bash", schema("mcp__idle__find", 8000), schema("mcp__used__find", 8000)]
    with Rig() as rig:
        work(Working(rig, "a", tools=tools).prompt("Go"), 9)
        Working(rig, "b", "/srv/blog", tools=tools).prompt("Go").use("mcp__used__find", {}).answer()
    found = savings(world)
    server = found["unused server"]
    assert (server["summary"], server["sessions"]) == ("The MCP server idle was never called", 2)
    assert server["tokens"] == pytest.approx(12 * 2000, rel=0.05)
    assert server["cost_usd"] == pytest.approx(2000 * (2 * WRITE + 10 * READ), rel=0.05)
    assert list(found) == ["unused server"]
    in_the_shop = world.json("explain", "--project", "shop")["savings"]
    assert sorted(each["summary"].split()[3] for each in in_the_shop) == ["idle", "used"]


def test_savings_are_ranked_in_dollars_with_evidence_and_advice(world):
    with Rig() as rig:
        work(Working(rig, "big").prompt("Go").run("cat dump", "x" * 200_000), 10)
        looping = Working(rig, "loop").prompt("Go")
        for _ in range(5):
            looping.run("make", "No rule", fails=True)
        clock = Working(rig, "clock").prompt("Go")
        for minute in range(10):
            clock.system = f"It is 10:0{minute}. " + "Be brief. " * 600
            clock.run(f"echo {minute}", str(minute))
    found = savings(world)
    assert list(found) == ["large results", "cache misses", "loops"]
    assert found["large results"]["cost_usd"] == pytest.approx(50_000 * (WRITE + 10 * READ), rel=0.05)
    assert [each["evidence"][0]["session"] for each in found.values()] == ["big", "clock", "loop"]
    (cause,) = world.json("explain", "clock")["cache_miss_causes"]
    assert (len(cause["calls"]), cause["cost_lost_usd"]) == (9, found["cache misses"]["cost_usd"])
    assert "9 misses of one cause" in world.run("explain", "clock").stdout
    printed = world.run("explain", "--since", "2026-01-01").stdout
    assert all(each["advice"] in printed and each["summary"] in printed for each in found.values())


def test_a_period_counts_only_its_own_calls(world):
    with Rig(at=DECEMBER_2026 - 10 * 86400 * 10**6) as rig:
        agent = work(Working(rig, tools=["Bash", schema("Idle", 4000)]).prompt("Go"), 2)
        rig.tick(10 * 86400)
        work(agent.prompt("More"), 4)
    for option, calls in (("--until", 3), ("--since", 5)):
        assert world.json("explain", option, "2026-12-18")["total"]["model_calls"] == calls
        assert savings(world, option, "2026-12-18")["unused schemas"]["tokens"] == pytest.approx(calls * 1000, rel=0.1)


def test_a_run_counts_only_its_own_calls_of_a_resumed_session(world):
    agent = Working(None, tools=["Bash", schema("Idle", 4000)])
    with Rig() as agent.rig:
        agent.prompt("Go").run("cat dump", "x" * 200_000)
        for minute in range(5):
            agent.system += f"It is 10:0{minute}."
            agent.run("make", "No rule", fails=True)
        agent.answer()
    with Rig(at=agent.rig.at) as agent.rig:
        agent.prompt("Thanks").answer()
    assert len(savings(world)) == 4
    found = savings(world, "--run", "last")
    assert list(found) == ["unused schemas"]
    assert found["unused schemas"]["tokens"] == pytest.approx(1000, rel=0.1)


def test_the_tables_tell_servers_apart_count_subagents_and_leave_out_deferred_schemas(world):
    tools = ["Bash", "mcp__a__search", "mcp__b__search", schema("mcp__c__later", 40_000, defer_loading=True)]
    with Rig() as rig:
        agent = Working(rig, tools=tools).prompt("Go").use("mcp__a__search", {})
        agent.delegate("Read", lambda child: child.use("Read", {"file_path": "a"}, "x" * 400_000)).answer()
    tokens = world.json("explain", "last")["tokens"]
    assert {each["name"]: each["calls"] for each in tokens["mcp_servers"]} == {"a": 1, "b": 0}
    assert tokens["tool_results"][0] == {"name": "Read", "tokens": pytest.approx(100_000, rel=0.02), "calls": 1}


def test_savings_cover_every_session_however_many_there_are(world):
    tools = ["Bash", schema("mcp__daily__find", 8000)]
    with Rig() as rig:
        for number in range(110):
            looping = Working(rig, f"s{number}", tools=tools).prompt("Go")
            for _ in range(3):
                looping.run("make", "No rule", fails=True)
        Working(rig, "cheapest", tools=tools).prompt("Go").use("mcp__daily__find", {})
    found = savings(world)
    assert list(found) == ["loops"]
    assert found["loops"]["sessions"] == 110
    of_one = world.json("explain", "s7")["findings"][0]["cost_usd"]
    assert found["loops"]["cost_usd"] == pytest.approx(110 * of_one, rel=0.005)  # Later tool ids are longer.


def test_the_users_own_prices_count_in_every_saving(world):
    with Rig() as rig:
        agent = Working(rig, tools=["Bash", "Idle"]).prompt("Go").run("cat dump", "x" * 200_000)
        for minute in range(5):
            agent.system += f"It is 10:0{minute}."
            agent.run("make", "No rule", fails=True)
    listed = {kind: each["cost_usd"] for kind, each in savings(world).items()}
    assert len(listed) == 4
    world.user_config("[prices.claude-sonnet-4-5]\ninput = 6\noutput = 30\ncache_read = 0.6\ncache_write = 7.5\n")
    doubled = {kind: 2 * cost for kind, cost in listed.items()}
    assert {kind: each["cost_usd"] for kind, each in savings(world).items()} == pytest.approx(doubled, rel=0.01)
