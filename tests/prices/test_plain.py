import json
import random
from datetime import UTC, datetime

import pytest

from relay.model.money import Charge
from relay.model.usage import Usage
from relay.prices.catalogue import Listing, list_charges, plain_periods, price_lists
from relay.prices.plain import ListedRates, is_plain, plain_charge
from relay.prices.pricing import Terms
from relay.prices.source import price_stamp
from support.rig import Rig, claude_reply
from support.world import write


def some_usage(chance, most):
    fresh, read, written, said, thought = (chance.randrange(most) for _ in range(5))
    written_long = chance.choice([None, 0, written // 2, written])
    return Usage(fresh + read + written, said + thought, read, written, None, written_long, reasoning=thought)


def test_it_is_the_librarys_price_for_every_model():
    chance, compared = random.Random(0), 0
    source = price_lists(price_stamp())[0]
    for provider in source.snapshot.providers:
        for model in provider.models:
            listing, region = Listing(provider, model, source), chance.choice(["", "us-east5"])
            listed = ListedRates(True, plain_periods(listing, region))
            for most in (50, 300_000):
                line = Charge(model.id, "unpriced", some_usage(chance, most))
                at = datetime(
                    chance.choice([2025, 2026, 2027]), chance.randint(1, 12), 1, chance.randrange(24), tzinfo=UTC
                )
                assert is_plain(line.usage)
                if ours := plain_charge(line, listed, at.date()):
                    assert [ours] == list(list_charges(line, listing, region, at))
                    compared += 1
    assert compared > 1000


@pytest.fixture
def rates(world):
    with Rig() as rig:
        for model in ("claude-sonnet-4-6", "claude-private-name"):
            rig.call({"model": model}, claude_reply(100_000, output=0), "messages", session="s")
    return world.store.with_name("rates.cache")


def shown(world):
    """Return the cost in an export, which prices each call anew, and whether the lists were loaded for it."""
    done = world.run("export", "s", "--format", "atif", env={"PYTHONPROFILEIMPORTTIME": "1"})
    return json.loads(done.stdout)["final_metrics"]["total_cost_usd"], "genai_prices" in done.stderr


def test_models_that_were_recorded_once_are_priced_without_the_lists(world, rates):
    assert shown(world) == (pytest.approx(0.3), False)
    assert "private" not in rates.read_text()


@pytest.mark.parametrize("damage", [("3", "x"), ("[[", "["), ("prices-", "older-"), ('"0001-01-01"', "7")])
def test_damaged_or_outdated_rates_are_looked_up_again_and_an_export_leaves_them_alone(world, rates, damage):
    write(rates, rates.read_text().replace(*damage))
    before = rates.read_bytes()
    assert (shown(world), rates.read_bytes()) == ((pytest.approx(0.3), True), before)


def test_stored_terms_keep_an_agents_cost_of_zero():
    terms = Terms(0, "private", Usage(1, 1), agent_cost=0.0)
    assert Terms.read(terms.stored()) == terms
