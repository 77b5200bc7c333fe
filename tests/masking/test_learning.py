"""A value that was masked by its name or its place is masked where it stands bare. All values are made up."""

import json
import random
import string

import pytest

from relay.config.settings import Limits, Privacy
from relay.masking.known_secrets import Credentials
from relay.masking.secrets import Masker
from relay.masking.shapes import ascii_of
from relay.model.captures import RunInfo
from relay.model.messages import MASK
from relay.recorder.capturer import Capturer
from relay.recorder.sanitizer import Sanitizer
from relay.util.health import Health
from relay.wrapper.registry import REGISTRY
from support.checks import everything_kept
from support.logs import CLAUDE, imported, lay_out, logged, own_rows
from support.rig import Rig, assistant, calling, completion, only_trace, result, user

VALUE = "Zq8vR2mK7xW4pL9t"


@pytest.mark.parametrize("value", [VALUE, "marmalade42", "9f86d081884c7d659a2feaa0c55ad015", "Zk3/9qLm+2Xv8Rt"])
@pytest.mark.parametrize(
    "form", ["DB_PASSWORD={}", "postgres://app:{}@db/x", '{{"password": "{}"}}', '["login", "--password", "{}"]']
)
def test_a_named_value_is_masked_from_then_on(form, value):
    masker = Masker()
    assert masker.mask(value) == value
    masker.mask(form.format(value))
    assert [masker.mask(value), masker.mask(f"Try `{value}`.")] == [MASK, f"Try `{MASK}`."]


@pytest.mark.parametrize("value", ["MyS3cretPassw0rd!", "Str0ngPass#2024", "SuperSecret@99"])
def test_a_password_that_a_person_made_up_is_remembered_though_it_says_what_it_is(value):
    assert Masker().mask(f"DB_PASSWORD={value}\nUse {value}") == f"DB_PASSWORD={MASK}\nUse {MASK}"


@pytest.mark.parametrize(
    "value",
    [
        "tulip-orange-4821",
        "correct-horse-battery-7",
        "Correct_Horse_Battery",
        "tulip.orange.42",
        "monkey-2024",
        "monkey-river-lamp",
    ],
)
@pytest.mark.parametrize(
    "form", ["DB_PASSWORD={}", "postgres://app:{}@db/x", '{{"passphrase": "{}"}}', "mysql -u root -p{} shop"]
)
def test_a_password_made_of_words_is_remembered(form, value):
    masker = Masker()
    masker.mask(form.format(value))
    assert masker.mask(f"Try {value}.") == f"Try {MASK}."


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("APP_SECRET", "tulip-orange-4821"),
        ("API_KEY", "correct-horse-battery-7"),
        ("PASSPHRASE", "correct horse battery staple"),
    ],
)
def test_a_longer_phrase_is_remembered_under_any_sure_name(name, value):
    assert Masker().mask(f'{name}="{value}"\nUse {value}') == f'{name}="{MASK}"\nUse {MASK}'


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("password", "postgres-dev-2024"),
        ("password", "minimum 8 characters"),
        ("password", "shop-eu-west-1.example.com"),
        ("secret", "billing-worker-01"),
        ("api_key", "claude-sonnet-4-5"),
        ("api_key", "not-needed-for-local-1"),
        ("key", "tulip-orange-4821"),
    ],
)
def test_a_name_a_host_or_a_hint_is_not_remembered(name, value):
    masker = Masker()
    masker.mask(json.dumps({name: value}))
    assert masker.mask(f"Use {value}") == f"Use {value}"


def test_a_password_that_a_url_escapes_is_known_unescaped():
    masker = Masker()
    masker.mask("postgres://app:Zk3%2F9qLm2Xv8Rt@db/x")
    assert masker.mask("It is Zk3/9qLm2Xv8Rt") == f"It is {MASK}"


@pytest.mark.parametrize("value", ["postgres", "correcthorsebattery", "test-token-1", "password123", "12345678"])
def test_an_ordinary_word_is_masked_only_by_its_name(value):
    assert Masker().mask(f"DB_PASSWORD={value}\nUse {value}") == f"DB_PASSWORD={MASK}\nUse {value}"


def test_it_reaches_neither_the_store_nor_an_export(world):
    world.export_everything()
    history = [user(f"Why does {VALUE} fail?"), user(f"Here is my .env:\nDB_HOST=db\nDB_PASSWORD={VALUE}")]
    answer = f"Check that the server expects `{VALUE}`."
    with Rig() as rig:
        rig.call(history, answer)
        rig.call([*history, assistant(answer), user(f"I typed {VALUE}.")], "Odd.")
    kept = everything_kept(world)
    assert (VALUE in kept, "DB_HOST=db" in kept, len(only_trace().turns)) == (False, True, 2)


def test_a_reply_that_says_it_before_its_tool_call_names_it(world):
    reply = calling(("t", {"command": f"export DB_PASSWORD={VALUE}"})) | {"content": f"I chose {VALUE}."}
    with Rig() as rig:
        rig.call([user("Go")], completion(reply))
        rig.call([user("Go"), reply, result("t", "ok")], "Done")
    assert VALUE not in everything_kept(world)
    assert only_trace().calls[0].reply.message.text == f"I chose {MASK}."


def test_a_command_line_that_says_it_before_it_names_it():
    run = RunInfo(arguments=(VALUE, "--password", VALUE))
    capturer = Capturer(Privacy(), Limits(), REGISTRY, Health(), b"", run)
    assert capturer.run.arguments == [MASK, "--password", MASK]


def test_a_session_that_held_it_before_it_was_named_stays_one_session():
    history = [user(f"What is {VALUE}?")]
    with Rig() as rig:
        for prompt in (f"DB_PASSWORD={VALUE}", f"So {VALUE} is secret.", "Bye"):
            rig.call(history, "I see.")
            history = [*history, assistant("I see."), user(prompt)]
    prompts = [turn.prompt.text for turn in only_trace().turns]
    assert prompts[1:] == [f"DB_PASSWORD={MASK}", f"So {MASK} is secret."]


def test_a_sessions_id_under_a_secret_name_does_not_split_the_session():
    session = "20261231_071500_a1b2c3"
    with Rig() as rig:
        rig.hermes("pre_llm_call", session, user_message="Show the environment")
        rig.hermes("post_tool_call", session, tool_name="terminal", result=f"HERMES_SESSION_KEY={session}")
        rig.hermes("pre_llm_call", session, user_message="Thanks")
    assert (only_trace().id, len(only_trace().turns)) == (session, 2)


def test_an_import_learns_it_too(world):
    files = logged(CLAUDE)
    prompts = [row["message"] for row in own_rows(files) if row.get("type") == "user"]
    first, *_, last = [each for each in prompts if isinstance(each["content"], str)]
    first["content"], last["content"] = f"DB_PASSWORD={VALUE}", f"I typed {VALUE}"
    lay_out(world.home, files)
    imported()
    kept = everything_kept(world)
    assert (VALUE in kept, f"I typed {MASK}" in kept) == (False, True)


@pytest.mark.parametrize("seed", range(20))
def test_many_values_are_found_as_a_few_are(seed):
    chance, many = random.Random(seed), Credentials(150)
    values = ["7" + "".join(chance.choices(string.ascii_letters + 'é/"', k=chance.randint(7, 30))) for _ in range(150)]
    for value in values:
        many.learn(value)
    words = [*values, *map(json.dumps, values), "記録", "x"]
    text = "".join(chance.choice(words) + chance.choice(["", " ", "\n", "é."]) for _ in range(300))
    expected = set()
    for value in values:
        (one := Credentials(1)).learn(value)
        expected.update(one.find(text, ascii_of(text)))
    assert set(many.find(text, ascii_of(text))) == expected != set()


def test_a_dump_of_passwords_finishes_and_does_not_push_out_the_runs_own_key():
    """Looking for each value in each line would take many minutes."""
    masker, chance = Masker(), random.Random(1)
    masker.learn("plain-looking-value")
    for _ in range(6000):
        masker.mask(f"DB_PASSWORD={chance.randbytes(12).hex()}\n" + "and so on " * 100)
    assert masker.mask("plain-looking-value") == MASK


@pytest.mark.parametrize("form", ["{}.staging1.corp", "staging1.corp.{}"])
def test_many_values_that_are_much_alike_finish(form):
    """Trying each of them wherever their common part stands would take many minutes."""
    masker, chance = Masker(), random.Random(1)
    for _ in range(4000):
        masker.mask(f"DB_PASSWORD='{(last := form.format(chance.randbytes(8).hex()))}'")
    assert masker.mask(".staging1.corp. " * 300_000 + last).endswith(f" {MASK}")


def test_a_masked_value_leaves_no_hash_that_a_guess_could_be_checked_against():
    fields = dict.fromkeys(("invalid", "paid", "id", "tool_id", "sessionId"), "DB_PASSWORD=marmalade42")
    one, other = (Sanitizer(Masker(), 100, salt).whole(fields) for salt in (b"one", b"other"))
    assert one["invalid"] == one["paid"] == f"DB_PASSWORD={MASK}"
    assert one["id"] == one["tool_id"] == one["sessionId"] != other["id"]


def test_a_credential_beyond_ascii_masks_no_other_text_of_its_length():
    masker = Masker()
    masker.learn("совершенносекретно")
    assert masker.mask("совершенносекретно или совершеннообычноее") == f"{MASK} или совершеннообычноее"
