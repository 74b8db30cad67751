"""Reading a magic's line."""

import contextlib
import shlex
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from IPython.core.error import UsageError

import tpunb
from tpunb.magics import parsing

MAGICS = {magic.name: magic for magic in parsing.MAGICS}


@pytest.mark.parametrize("code", ["-x", "f('--host', \"it's\")  # why", "{'a':  $b}", "x --y", "'unclosed"])
def test_code_after_the_flags_is_untouched(code):
    args = MAGICS["tpu_pull"].parse(f"--host 2 --max-bytes='1 GB' {code}")
    assert (args.host, args.max_bytes, args.rest) == (2, "1 GB", code)


@pytest.mark.parametrize("line", [r"my\ script.py --out a\ b", r"""it\'s.py "say \"a b\"" 'c\' d\\ e"""])
def test_a_command_is_split_as_a_shell_does(line):
    assert parsing.split_command(None, MAGICS["tpu_run"].parse(f"--fresh {line}").rest) == shlex.split(line)


@pytest.mark.parametrize(
    ("name", "line", "message"),
    [
        ("tpu", "--host 0", "no flag --host; did you mean --hosts"),
        ("tpu_connect", "--sim v6e-16", "no flag --sim"),
        ("tpu_connect", "--env 'A=1", "never closed"),
        ("tpu_pull", "--host 1", "EXPR is missing"),
        ("tpu_pull", "--host one x", "invalid int value: 'one'"),
        ("tpu_auto", "yes", "invalid choice"),
    ],
)
def test_mistakes(name, line, message):
    with pytest.raises(UsageError, match=message):
        MAGICS[name].parse(line)


@given(
    st.sampled_from(sorted(MAGICS)),
    st.lists(st.sampled_from(["--hosts", "--name", "=", "'", '"', "\\", " ", "x", "-", "#", "%"])),
)
def test_any_line_parses_or_is_a_usage_error(name, parts):
    with contextlib.suppress(UsageError):
        assert MAGICS[name].parse("".join(parts)) is not None


@pytest.mark.parametrize("name", MAGICS)
def test_help_lists_every_flag(name, capsys):
    magic = MAGICS[name]
    assert magic.bind(None)("--help") is None
    shown = capsys.readouterr().out
    for flag, _ in magic.arguments:
        assert not flag.startswith("-") or flag in shown


NEEDS_NO_SLICE = {
    "local",
    "tpu_auto",
    "tpu_connect",
    "tpu_detect",
    "tpu_disconnect",
    "tpu_pause",
    "tpu_runs",
    "tpu_stop",
    "tpu_watch",
}
# A valid line for each magic that needs more than any one word.
LINES = {"tpu_plan": "v6e-4 f(x)", "tpu_collective": "psum x", "tpu_colocated": "--inputs x", "tpu_push": "In"}


@pytest.mark.parametrize("name", sorted(MAGICS.keys() - NEEDS_NO_SLICE))
def test_a_magic_before_connecting_says_what_to_do(name):
    magic, shell = MAGICS[name], SimpleNamespace(user_ns={"In": []})
    needs_a_word = any(
        not flag.startswith("-") and options.get("nargs") in (None, "+") for flag, options in magic.arguments
    )
    line = LINES.get(name, "f(x)" if magic.rest or needs_a_word else "")
    with pytest.raises(tpunb.ConnectError, match="Run %tpu_connect"):
        magic.bind(shell)(line, "pass" if magic.kind == "cell" else None)
