"""No secret is stored, and what only looks like one is."""

import time
from unittest import mock

import pytest

from tpunb.client.session.connect_line import connect_line
from tpunb.model.options import ConnectOptions
from tpunb.process.redaction import hide
from tpunb.provenance import flags, machine

SECRET = "hunter2"
RANDOM = "9f8a7b6c5d4e3f2a1b0c9d8e7f6a5b4c"


@pytest.mark.parametrize(
    "line",
    [
        "--hf_token=@",
        "--hf-token @",
        "--wandb_api_key @",
        "--db.password=@",
        "hf_access_token=@",
        "+auth.apiKey=@",
        "--data=https://me:@@example.com/a",
        "--data https://example.com/a?x=1&sig=@",
        "--set=client_secret=@",
        '--config={"token":"@"}',
    ],
)
def test_a_secret_on_a_command_line_is_hidden(line):
    words = f"--lr 0.1 {line.replace('@', SECRET, 1)} --steps 3".split()
    shown = " ".join(flags.hide_in_words(words))
    assert SECRET not in shown and shown.startswith("--lr 0.1 ") and shown.endswith(" --steps 3")


def test_the_flags_of_training_are_no_secrets():
    words = "--max_tokens 512 --tokenizer gpt2 --eos_token </s> --key 7 --data_key text tokens_per_step=9 --use_auth"
    words += " --seed 3 --use_token=true --init=gs://bucket/run1/9f8a7b6c5d4e3f2a1b0c --passes 2"
    words += f" --max_token 512 --n_pass 2 --class_token mean --tokenizer /c/snapshots/{RANDOM} --revision {RANDOM}"
    assert flags.hide_in_words(words.split()) == words.split()


@pytest.mark.parametrize(
    "code",
    [
        'HF_TOKEN = "@"',
        'token: str = "@"',
        "login(token='@')",
        'os.environ["WANDB_API_KEY"] = "@"',
        'os.environ.setdefault("HF_TOKEN", "@")',
        'parser.add_argument("--hf-token", type=str, default="@")',
        'PASSWORD = (\n    "@"\n)',
        'settings = {"user": "me", "password": "@"}',
        f'wandb.login(key="{RANDOM}")',
        f'login("{RANDOM}")',
        f'a = "hf_{RANDOM}"',
        "!HF_TOKEN=@ python fetch.py --token @",
        "%env HF_TOKEN=@",
        "%env DB_PASSWORD @",
        'api_key: str | None = "@"',
        'password: Optional[str] = "@"',
        'WANDB_API_KEY: Final = """@"""',
        'api_key: str = field(default="@")',
        'parser.add_argument(\n    "--wandb_api_key",\n    type=str,\n    default="@",\n)',
        'flags.DEFINE_string("db_password", "@", "x")',
        'a = os.getenv("WANDB_API_KEY") or "@"',
        'get(url, auth=("me", "@"))',
        'secrets = {\n    "a": ["b"],\n    "db": "@",\n}',
        f"!wandb login {RANDOM}",
        f'os.system("wandb login {RANDOM}")',
        f"# WANDB_API_KEY = {RANDOM}",
        f'api_key = Wrapped(\n    a,\n    b,\n    "{RANDOM}",\n)',
        '"""-----BEGIN RSA PRIVATE KEY-----\n@\n-----END RSA PRIVATE KEY-----"""',
    ],
)
def test_a_secret_in_code_is_hidden(code):
    shown = hide(f"rate = 1\n{code.replace('@', SECRET)}\nsteps = 2", is_python=True)
    assert SECRET not in shown and RANDOM not in shown and shown.startswith("rate = 1") and shown.endswith("steps = 2")


def test_ordinary_code_stays_as_it_is():
    code = f"""
key, subkey = jax.random.split(key)
token = tokens[:, -1]
next_token = sample(logits, key=key, pad_token="<pad>")
max_tokens, user_token = 100, 1
user_token = "<start_of_turn>user"
kinds = ["hf_token", "name"]
hf_token = os.environ["HF_TOKEN"]
if token == "a": pass
names = ["token", "position", "key", "value"]
from transformers import hf_argparser_for_models
parser.add_argument("--hf_token", help="the token for the hub")
out = forward_pass(x, mode="train")
model = Wav2Vec2ForSequenceClassification.from_pretrained("/c/snapshots/{RANDOM}", token=token)
other = load(name, token=token, revision="{RANDOM}")
def fit(token: str, mode="training"): print("token: ", token, "in", mode)
"""
    assert hide(code, is_python=True) == code


def test_settings_need_no_quotes():
    assert hide(f"rate: 0.1\napi_key: {SECRET}\neos_token: end") == "rate: 0.1\napi_key: [hidden]\neos_token: end"


@pytest.mark.parametrize(
    ("settings", "shown"),
    [
        (f"- name: WANDB_API_KEY\n  value: {RANDOM}", "- name: WANDB_API_KEY\n  value: [hidden]"),
        (f"- name: DB_PASSWORD\n  value: {SECRET}", "- name: DB_PASSWORD\n  value: [hidden]"),
        (f"api_key: ${{oc.env:WANDB_API_KEY,{RANDOM}}}", "api_key: ${oc.env:WANDB_API_KEY,[hidden]}"),
        (f'{{"api_keys": ["{SECRET}"], "a": "b"}}', '{"api_keys": ["[hidden]"], "a": "b"}'),
        (f"secrets:\n  db: {SECRET}  # ours\nrate: 1", "secrets:\n  db: [hidden]  # ours\nrate: 1"),
        (f'[secrets]\ndb = "{SECRET}"\n[a]\nb = "c"', '[secrets]\ndb = "[hidden]"\n[a]\nb = "c"'),
        ("max_token: 512  # the longest\npad_token: '[PAD]'\nhf_token: ${oc.env:HF_TOKEN}", None),
    ],
)
def test_only_the_secret_of_a_config_is_hidden(settings, shown):
    assert hide(settings) == (shown or settings)


def test_what_is_inside_a_secret_is_hidden_and_a_revision_is_not():
    values = {"secrets": {"db": SECRET, "pin": 1234}, "passwords": [SECRET], "c": {"rev": RANDOM, "max_token": 512}}
    assert flags.of_values(values) == {
        "secrets.db": "[hidden]",
        "secrets.pin": "[hidden]",
        "passwords": "[[hidden]]",
        "c.rev": repr(RANDOM),
        "c.max_token": "512",
    }
    assert flags.hide_in_words(["--api_keys", RANDOM, RANDOM, "a.yaml"])[1:] == ["[hidden]", "[hidden]", "a.yaml"]


@pytest.mark.parametrize("piece", ['"a_token":"abc1",', "eos_token:", "token=(", "secrets:\n ", "token: a[", RANDOM])
def test_hiding_takes_linear_time(piece):
    def seconds(count):
        start = time.process_time()
        hide("key " + piece * count), hide("key " + piece * count, is_python=True)
        return time.process_time() - start

    assert seconds(10_000) < 30 * seconds(1000) + 0.1


def test_the_value_of_a_secret_variable_is_hidden_under_any_name(monkeypatch):
    monkeypatch.setenv("MY_SERVICE_TOKEN", "correct-horse")
    monkeypatch.setenv("DATABASE", "battery-staple")
    assert flags.hide_in_words(["--who", "correct-horse"]) == ["--who", "[hidden]"]
    found = flags.of_values({"a": "correct-horse", "b": {"c": ["battery-staple"]}, "d": RANDOM, "model": "gpt2"})
    assert found == {"a": "[hidden]", "b.c": "[[hidden]]", "d": "[hidden]", "model": "'gpt2'"}


def test_only_start_up_flags_are_taken_from_the_environment():
    kept = {"XLA_FLAGS": "--xla_a=1", "LIBTPU_INIT_ARGS": "--b", "JAX_ENABLE_X64": "1"}
    others = {"HF_TOKEN": SECRET, "ANYTHING": SECRET, "JAX_API_KEY": SECRET, "TPU_WORKER_HOSTNAMES": "a,b"}
    assert machine.startup_flags(kept | others) == kept
    assert SECRET not in str(machine.startup_flags({"XLA_FLAGS": f"--to=https://me:{SECRET}@a --token={SECRET}"}))


def test_the_line_that_a_runs_warning_gives_to_connect_again_has_no_secret():
    env = {"ANYTHING": SECRET, "XLA_FLAGS": "--a", "DEBUG": "1"}
    options = ConnectOptions(env=env, pip=(f"git+https://me:{SECRET}@example.com/a",))
    line = connect_line(mock.Mock(simulated=False), None, options, has_own_cluster=False)
    assert SECRET not in line and line.endswith("--env ANYTHING=... --env XLA_FLAGS=--a --env DEBUG=1")
