"""Secrets that only their name or their place gives away. All values are made up."""

import json
import random
import re
import string

import pytest
from hypothesis import given
from hypothesis import strategies as st

from relay.masking.known_secrets import credentials_in
from relay.masking.secrets import Masker
from relay.model.messages import MASK
from support.checks import everything_kept
from support.rig import Rig, only_trace, user
from support.values import VALUES
from support.world import ROOT

VALUE = "Xk29fjq0Lm3zzA7bQ"
FORMS = [
    "DB_PASSWORD={}",
    "export MISTRAL_API_KEY='{}'",
    "aws_secret_access_key     = {}",
    "aws configure set aws_secret_access_key {}",
    "  secretAccessKey: '{}',",
    'os.environ["AWS_SECRET_ACCESS_KEY"] = "{}"',
    'password = os.getenv("DB_PASSWORD", "{}")',
    'api_key: str = "{}"',
    "- name: DB_PASSWORD\n  value: {}\n- name: OTHER",
    "<password>{}</password>",
    "mysql -u root -p{} shop",
    "jdbc:oracle:thin:scott/{}@db.corp.test:1521/shop",
    "deploy --token {} --force",
    "curl -u me:{} https://example.test",
    "postgres://app:{}@db/x",
    "jdbc:postgresql://db/x?user=a&password={}&ssl=true",
    "Server=db;User Id=sa;Password={};Database=shop",
    "curl 'https://api.example.test/v1?api_key={}&page=2'",
    "\x1b[01;31m\x1b[KDB_PASS\x1b[m\x1b[KWORD={}",
    "PROJECT_SECRET={}",
    "NO_REPLY_PASSWORD={}",
    "DB_PASSWORD_READONLY={}",
    "TOKEN_GITHUB={}",
    'const apiKey =\n  "{}";',
    'API_KEY = (\n    "{}"\n)',
    'secret = """{}"""',
    "curl \\\n  -u admin:{} \\\n  https://example.test",
    "İstanbul ß: password={}",
]


@pytest.mark.parametrize("form", FORMS)
def test_just_the_value_goes_in_plain_text_and_in_json(form):
    for wrap in (str, lambda text: json.dumps({"out": text}, ensure_ascii=False, indent=1)):
        assert Masker().mask(wrap(form.format(VALUE))) == wrap(form.format(MASK))


@pytest.mark.parametrize("password", ["$uperS3cretPw", "*Kd83hsPw", "p@ss#1!word9", "mysecretpassword"])
def test_a_password_may_start_like_a_reference(password):
    assert Masker().mask(f"postgres://app:{password}@db/x") == f"postgres://app:{MASK}@db/x"


@pytest.mark.parametrize(
    "password",
    [
        "Zk3/9qLm2Xv8Rt",
        "/a8+Lp20QxVn4k=",
        "7/Lp20QxVn4k/",
        "a8@Lp/20QxVn4k",
        "q7#Lp?2/0Qx:V",
        "Zk3'9q\\Lm2Xv8",
        "red/fox",
    ],
)
def test_a_password_in_a_url_may_hold_any_sign(password):
    for form in ("amqps://app:{}@queue/jobs?to=a@b", "https://me:{}@git.example/@x,redis://:{}@c:1"):
        assert Masker().mask(form.replace("{}", password)) == form.replace("{}", MASK)


@pytest.mark.parametrize("password", ["123/aBc9XyZ2q", "8080/x7k2m9q4", "44#aBc9XyZ2q", "12?Zq8/vR2m", "2024/Summer!"])
@pytest.mark.parametrize(
    "form", ["https://u:{}@host", "https://jo.doe:{}@git.example/a.git", "wss://u:{}@10.0.0.5/x", "ftp://u:{}@files"]
)
def test_a_password_in_a_url_may_open_like_a_port(form, password):
    assert Masker().mask(form.format(password)) == form.format(MASK)


@pytest.mark.parametrize("form", ["postgresql+asyncpg://app:{}@db/x", "http://me:{}@proxy.example:3128"])
def test_a_password_that_reads_as_a_port_and_a_path_goes_where_no_path_could_stand(form):
    assert Masker().mask(form.format("2024/summer")) == form.format(MASK)


def test_few_generated_passwords_that_open_like_a_port_pass_for_paths():
    chance, alphabet = random.Random(1), string.ascii_letters + string.digits + "/+"
    passwords = [f"{chance.randint(1, 9999)}/" + "".join(chance.choices(alphabet, k=16)) for _ in range(1000)]
    assert sum(leaks({"text": "https://u:<SECRET>@git.example/x", "secret": each}) for each in passwords) <= 10


@pytest.mark.parametrize("origin", ["http://localhost:3000", "http://host:8080", "https://app.example:443"])
@pytest.mark.parametrize(
    "path",
    [
        "/users/@me",
        "/node_modules/@babel/core",
        "/pkg@1.2.3",
        "/i18next@latest",
        "/u/bob@example.com",
        "/u/JSmith42%2Bnews@example.com",
        "/api/aB3x9Zk2Qw/bob@example.com",
        "/aB3x9Zk2Qw@2x.png",
        "/aB3x9Zk2Qw/@me",
        "/#/u/bob@example.com",
        "/?q=bob@example.com",
        "/u?e=bob@example.com&x=1",
        "/Patient('bob@example.com')",
        "/9f86d081-884c-7d65/bob@example.com",
        ",bob@example.com",
    ],
)
def test_a_port_and_a_path_with_an_at_sign_stay(origin, path):
    assert Masker().mask(origin + path) == origin + path


def test_few_generated_passwords_in_urls_pass_for_paths():
    chance, alphabet = random.Random(1), string.ascii_letters + string.digits + "/+=/@#?:&%"
    passwords = ["".join(chance.choices(alphabet, k=20)) for _ in range(1000)]
    for form in ("postgres://app:<SECRET>@db:5432/x", "smtp://me@corp.example:<SECRET>@mail.example"):
        assert sum(leaks({"text": form, "secret": each}) for each in passwords) <= 20


@pytest.mark.parametrize(
    "text",
    [
        "https://example.com:8443/users/@maria/posts http://web:3000/img/aB3x9Zk2Qw@2x.png",
        "http://localhost:$PORT/@vite/client http://api:{port}/u/a@b http://host:port/@me http://[::1]:80/a@b",
        "git+ssh://git@example.com:team/repo.git@v1.2 ssh://build:team/repo@main file://C:/Users/me@corp/x",
        "postgres://db:5432/shop?user=me@corp redis://cache:6379/0?id=a1@b ['http://web:80','me@example.com']",
        "webpack://app:src/node_modules/@babel/x webpack://app:lib/.pnpm/lodash@4.17.21/x app://ui:Main/@types/a",
        'password = os.environ["DB_PASSWORD"]',
        "DB_PASSWORD=${DB_PASSWORD}",
        "connect(password=password, token=self.token)",
        "max_tokens: 4096, token_count=123456789",
        "--- PASS: TestParse/case_1",
        '{"pass": 1200, "fail": 3, "@inquirer/password": "4.0.10"}',
        "PWD=/workspace/App",
        'password = i18n.t("x")',
        "find /var/lib/mysql -print",
        "DB_PASSWORD_FILE=db_pw_2024",
        "git checkout sk-1234-fix-login-redirect-loop",
        "uses: docker://alpine:3.18@sha256:" + "ab" * 32,
        "voice = 'sk-SK-ViktoriaNeural-Standard'",
        "QUJD" * 100 + "+AIza" + "aB3" * 20 + "/" + "QUJD" * 100,
        "![a](data:image/png;base64," + "QUJD" * 100 + "+AIza" + "aB3" * 20 + ")",
    ],
)
def test_what_is_no_secret_stays(text):
    assert Masker().mask(text) == text


@pytest.mark.parametrize("form", ["DB_PASSWORD={}", "  password: {}", "DB_PASSWORD='{}'"])
def test_few_generated_passwords_pass_for_references_or_code(form):
    chance, alphabet = random.Random(1), string.ascii_letters + string.digits + "!@#$%^&*()"
    passwords = ["".join(chance.choices(alphabet, k=20)) for _ in range(1000)]
    assert sum(leaks({"text": form.format("<SECRET>"), "secret": each}) for each in passwords) <= 20


def test_a_learnt_value_goes_where_it_stands_alone():
    masker = Masker()
    masker.learn("postgres1")
    assert masker.mask("postgres15 mypostgres1 postgres1. -ppostgres1") == f"postgres15 mypostgres1 {MASK}. -p{MASK}"


def test_which_variables_are_learnt():
    secret = {"AZURE_OPENAI_KEY": "0a1b2c3d4e5f60718293a4b5c6d7e8f9", "SECRET_KEY": "djangoSecret91827364abc"}
    others = {"PWD": "/srv/shop-2024", "SSH_KEY": "/srv/keys/id_ed25519", "GPG_KEY": "A035C8C19219BA821ECEA86B64E628F8"}
    assert credentials_in(secret | others) == list(secret.values())


DOCUMENT = {
    "password": 12345678,
    "env": [{"name": "API_KEY", "value": VALUE}, {"name": "HOST", "value": "db1.internal"}],
    "argv": ["deploy", "--password", "sunshine", "--host", "db1"],
    "schema": {"password": {"type": "string"}, "secret": ["one1one1", "two2two2"]},
}
MASKED = json.loads(re.sub(f'12345678|"{VALUE}"|"sunshine"', f'"{MASK}"', json.dumps(DOCUMENT)))


def test_a_document_is_masked_alike_as_text_and_as_fields(world):
    assert Masker().mask(json.dumps(DOCUMENT)) == json.dumps(MASKED)
    with Rig() as rig:
        rig.hermes("post_tool_call", tool_name="deploy", tool_input=DOCUMENT, result="ok")
        rig.call({"messages": [user("Hi")], "api_key": VALUE}, "Hello", session="s")
    tool = next(event.span for event in only_trace().events if event.span.name == "deploy")
    assert tool.request.arguments == MASKED
    assert VALUE not in everything_kept(world)


TEXTS = st.sampled_from([form.format(VALUE) for form in FORMS])


@given(st.dictionaries(st.sampled_from(["password", "key", "value", "name"]), VALUES | TEXTS))
def test_json_stays_valid_and_masking_twice_changes_nothing_more(document):
    masked = Masker().mask(json.dumps(document))
    assert json.loads(masked).keys() == document.keys()
    assert Masker().mask(masked) == masked


@pytest.mark.parametrize("unit", ["key=", 'key="', "pass ", "token:", "mysql ", "curl ", "\x1b[m", "pw", "@tcp("])
def test_masking_finishes_on_text_made_to_slow_it(unit):
    """Quadratic work on this much would take many minutes."""
    assert Masker().mask(unit * (300_000 // len(unit)) + "\nend").endswith("end")


def labelled(name):
    return [json.loads(line) for line in (ROOT / f"fixtures/masking/{name}.jsonl").read_text().splitlines()]


def leaks(row):
    """Any six characters of it."""
    masked, secret = Masker().mask(row["text"].replace("<SECRET>", row["secret"])), row["secret"]
    pieces = (secret[start : start + 6] for start in range(max(1, len(secret) - 5)))
    return any(piece in masked and piece not in row["text"] for piece in pieces)


@pytest.mark.parametrize("name", ["tuning", "held-out"])
def test_the_docs_give_the_true_rates(name):
    secrets, innocent = labelled(f"{name}-secrets"), labelled(f"{name}-innocent")
    masked = sum(not leaks(row) for row in secrets)
    changed = sum(Masker().mask(row["text"]) != row["text"] for row in innocent)
    row = f"| `{name}` | {masked} of {len(secrets)} | {changed} of {len(innocent)} |"
    assert row in (ROOT / "docs/reliability.md").read_text()


def test_a_secret_is_found_as_surely_amid_a_stream_of_events():
    events = 'data: {"type":"a","index":0}\n\n' * 2184  # The secret straddles the end of the first window.
    texts = [row["text"].replace("<SECRET>", row["secret"]) for row in labelled("tuning-secrets")]
    for text in (*texts, *(form.format(VALUE) for form in FORMS)):
        assert Masker().mask(events + text).removeprefix(events) == Masker().mask(events[:30] + text)[30:]
