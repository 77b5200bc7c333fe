import pytest

from relay.config.load import load
from relay.spec.policy import NO_POLICY
from relay.util.errors import RelayError
from relay.wrapper.registry import REGISTRY

OWN = '[policy]\nmax_repeats = 5\nrun.max_cost = 2\ndeny = [{tool = "Bash"}]\n'


def limits(policy):
    return {limit.key: limit.most for limit in policy.limits}


def test_there_is_none_unless_one_is_set():
    assert load(REGISTRY).policy == load(REGISTRY).daemon_policy == NO_POLICY


def test_a_project_may_tighten_with_no_trust(world):
    world.user_config(OWN)
    world.project_config('[policy]\nmax_repeats = 3\nrun.max_cost = 1\nday.max_calls = 9\ndeny = [{tool = "Edit"}]')
    settings = load(REGISTRY)
    assert (settings.untrusted, settings.policy.max_repeats) == ((), 3)
    assert limits(settings.policy) == {"policy.run.max_cost": 1, "policy.day.max_calls": 9}
    assert [rule.tool for rule in settings.policy.tool_rules] == ["Bash", "Edit"]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("config.toml", "policy.run.max_cost = 3"),
        ("config.toml", "policy.max_repeats = 6"),
        ("config.toml", "policy.fail_closed = false"),
        ("config.toml", 'policy.mode = "observe"'),
        ("config.toml", 'prices."*" = {input = 0, output = 0}'),
        ("plugins.toml", '[[components]]\nkind = "adaptive"\nconfig.acg.provider = "anthropic"'),
    ],
)
def test_loosening_or_rewriting_needs_trust(world, name, text):
    world.user_config(OWN)
    before = load(REGISTRY)
    world.project_config(text, name)
    ignored = load(REGISTRY)
    assert (ignored.policy, ignored.prices, bool(ignored.untrusted)) == (before.policy, before.prices, True)
    world.run("trust", "--yes")
    trusted = load(REGISTRY)
    assert (trusted.policy, trusted.prices) != (before.policy, before.prices)


def test_a_project_cannot_loosen_a_flag_or_empty_the_rules(world):
    world.user_config('policy.deny = [{tool = "Bash"}]')
    world.project_config('policy = {mode = "observe", deny = []}\nprices."*" = {input = 0, output = 0}')
    settings = load(REGISTRY, flags={"max_cost": "$1.50"})
    assert (limits(settings.policy), settings.prices) == ({"policy.run.max_cost": 1.5}, {})
    assert (settings.policy.only_observes, len(settings.policy.tool_rules)) == (False, 1)


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("[policy.run]\nmax_costs = 1", "max_cost"),
        ("[policy]\nmax_cost = 1", r"\[policy.run\]"),
        ('[policy.run]\nmax_cost = "1"', "without quotes"),
        ("[policy.day]\nmax_calls = 0", "policy.day.max_calls must be"),
        ('[[policy.deny]]\nreason = "No."', "a table with a tool"),
        ('[[policy.deny]]\ntool = "*"\narguments = "("', "regular expression"),
    ],
)
def test_a_policy_that_is_mistyped_is_an_error(world, text, complaint):
    world.user_config(text)
    with pytest.raises(RelayError, match=complaint):
        load(REGISTRY)


def test_doctor_and_the_dry_run_show_it(world):
    world.user_config(OWN)
    for command in (["doctor"], ["run", "--dry-run", "--agent", "claude"]):
        shown = world.run(*command, code=None).stdout
        assert all(text in shown for text in ("at most $2.00 a run", "deny Bash", "fails closed")), command


@pytest.mark.parametrize(
    ("rule", "mend"),
    [
        ("Bash(git push", "a form such as"),
        ("^(Bash|Edit)$", "a form such as"),
        ("Bash, Edit", "between them"),
        ("Bash(ls), Read(a)", "between two rules"),
        ("Bash()", "without parentheses"),
        ("Bash(git:* push)", "only at the end"),
        ("Bash(command:rm *)", "Leave out the parameter"),
        ("PowerShell(Remove-Item *)", "aliases"),
        ("Read(!sample.env)", "narrow the other"),
        ("Read(keys\\a.pem)", "write /"),
        ("WebFetch(https://a.test)", "domain:example.com"),
        ("WebSearch(cats)", "parameter:value"),
    ],
)
def test_a_tool_rule_that_could_never_match_is_an_error(world, rule, mend):
    world.user_config(f"policy.deny = ['{rule}']")
    with pytest.raises(RelayError, match=f"cannot be applied.*{mend}"):
        load(REGISTRY)


def test_a_word_boundary_that_toml_has_swallowed_is_an_error(world):
    world.user_config('policy.deny = [{tool = "Bash", arguments = "\\brm\\b"}]')
    with pytest.raises(RelayError, match="single quotes"):
        load(REGISTRY)


def test_a_pasted_list_of_rules_is_read_and_a_misspelt_tool_is_pointed_out(world):
    world.project_config('policy.deny = ["Bash(git push:*)", "TodoWrite", "Bsh", {tool = "Edit"}]')
    settings = load(REGISTRY)
    assert [rule.tool for rule in settings.policy.tool_rules] == ["Bash(git push:*)", "TodoWrite", "Bsh", "Edit"]
    assert [each.rpartition(". ")[2] for each in settings.warnings] == ['Did you mean "bash"?']
