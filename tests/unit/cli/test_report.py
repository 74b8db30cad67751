"""`tpunb doctor --report`."""

import json
import os
import subprocess
import sys
import zipfile

import pytest

from tests.support.packages import metadata
from tests.support.processes import free_port, slow_python
from tests.support.slices import write_files
from tpunb.cluster.doctor.redaction import redact


def doctor(*flags, **env):
    command = [sys.executable, "-m", "tpunb", "doctor", *map(str, flags)]
    return subprocess.run(command, env=os.environ | env, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("the head said 0123456789abcdef twice", "the head said [hidden] twice"),
        ("pip install git+https://me:p@ss@example.org/a.git", "pip install git+https://[hidden]@example.org/a.git"),
        ("(`python train.py --api-key abc --steps 3`)", "(`python train.py --api-key [hidden] --steps 3`)"),
        ("jupyter --IdentityProvider.token=abc x", "jupyter --IdentityProvider.token=[hidden] x"),
        ("{'WANDB_API_KEY': 'abc', 'A': '1'}", "{'WANDB_API_KEY': '[hidden]', 'A': '1'}"),
        ("GET /a?X-Goog-Signature=abc&b=1", "GET /a?X-Goog-Signature=[hidden]&b=1"),
        ("Authorization: Bearer abc.def", "Authorization: Bearer [hidden]"),
        ("Authorization: Basic dXNlcg==", "Authorization: Basic [hidden]"),
        ("password: hunter2hunter2\nuser: me", "password: [hidden]\nuser: me"),
        ("TOKEN = 'abc'; secret = abc", "TOKEN = '[hidden]'; secret = [hidden]"),
        ('{"password": "two words", "a": 1}', '{"password": "[hidden]", "a": 1}'),
        (f"login('hf_{'a' * 30}')", "login('[hidden]')"),
        ("a\n-----BEGIN EC PRIVATE KEY-----\nabc\n-----END EC PRIVATE KEY-----\nb", "a\n[hidden]\nb"),
        ("The head refused this host's token: give 1 to all.", "The head refused this host's token: give 1 to all."),
        ("tokenizers==0.23.3\nkeyring==1.0\nSecretStorage==3", "tokenizers==0.23.3\nkeyring==1.0\nSecretStorage==3"),
    ],
)
def test_secrets_are_hidden_and_the_rest_stays(text, expected):
    assert redact(text, ["0123456789abcdef\n", "1", ""]) == expected


def test_a_report_is_written_when_nothing_can_be_reached(tmp_path):
    address, secrets = f"127.0.0.1:{free_port()}", {"RAY_AUTH_TOKEN": "5ecre7" * 8, "HF_TOKEN": "something-private"}
    done = doctor("--report", tmp_path / "report.zip", address, XLA_FLAGS="--a=something-private", **secrets)
    assert done.returncode == 1 and f"Wrote {tmp_path}/report.zip" in done.stdout
    with zipfile.ZipFile(tmp_path / "report.zip") as archive:
        texts = {name: archive.read(name).decode() for name in archive.namelist()}
    assert all(f"Nothing answers at {address}" in texts[name] for name in ("checks.txt", "selftest.txt"))
    assert f"pytest=={pytest.__version__}" in texts["versions.txt"] and "slurm" in texts["detection.txt"]
    assert json.loads(texts["hosts.jsonl"])["slice"] == "This machine" and "logs/doctor.log" in texts
    assert "XLA_FLAGS=--a=[hidden]" in texts["environment.txt"]
    assert not any(secret in text for secret in secrets.values() for text in texts.values())


def test_jaxs_selftest_is_not_run_on_torchs_libtpu(tmp_path):
    for name, version in (("torch", "2.9.0"), ("torch_xla", "2.9.0"), ("libtpu", "0.0.21")):
        write_files(tmp_path, {f"{name}-{version}.dist-info/METADATA": metadata(name, version)})
    python = slow_python(tmp_path, f"export PYTHONPATH={tmp_path}")
    output = doctor("--selftest", "--python", python, f"127.0.0.1:{free_port()}").stdout
    assert "checked for --backend torch_xla" in output and output.endswith(
        "The self-test is skipped, as it uses JAX.\n"
    )


def test_a_bad_destination_is_refused_before_any_check(tmp_path):
    (notebook := tmp_path / "work.ipynb").write_text("{}")
    for place, cause in ((notebook, "not a zip"), (tmp_path / "a/b.zip", "No such file"), ("gs://a/b.zip", "is a URL")):
        done = doctor("--report", place)
        assert done.returncode == 1 and cause in done.stderr and not done.stdout
    assert notebook.read_text() == "{}"
