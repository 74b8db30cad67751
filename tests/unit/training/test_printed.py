"""Reading metrics from a run's output."""

import asyncio
import collections
import io
import json
import logging
import math
import os
import random
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import tqdm

from tpunb.agent.capture import Capture
from tpunb.agent.log_buffer import LogBuffer
from tpunb.protocol import pipe
from tpunb.protocol.requests import Earlier
from tpunb.run_log.entries import encode_entry
from tpunb.run_log.history import History, rows
from tpunb.run_log.summary import skim
from tpunb.runtime import recorder
from tpunb.scripts.metrics import Taps
from tpunb.training.printed import curves, listening


class Output(io.TextIOBase):
    """A run's stream. `step` is how far the run is, and `curves` what has been recorded."""

    def __init__(self):
        self.curves, self.steps_made = {}, None
        self.lines = listening._Lines(SimpleNamespace(guard=SimpleNamespace(state=SimpleNamespace(is_run=True))), self)

    def at(self, step, program=1):
        self.steps_made = step, program

    def write(self, text):
        self.lines.feed(pipe.STDOUT, text.encode())

    def tap_printed(self, step, values):
        for name, value in values.items():
            self.curves.setdefault(name, []).append((step, value))


def read(text):
    """Prints the text three times, at the run's steps 99, 199 and 299. Its own step `N` is 0, 10 and 20."""
    out = Output()
    for turn in range(3):
        out.at(100 * turn + 99)
        numbers = {"<N>": 10 * turn, "<E>": turn + 1, "<A>": A[turn], "<B>": B[turn], "<W>": "abc"[turn] * 2}
        line = text
        for mark, number in numbers.items():
            line = line.replace(mark, str(number))
        print(line, file=out)
    return out.curves


A, B = (0.91, 0.52, 0.13), (7.25, 8.5, 9.75)
OWN, RUNS = (0, 10, 20), (99, 199, 299)
FORMATS = [
    ("step <N>: loss=<A>", OWN, {"loss": A}),
    ("loss: <A>", RUNS, {"loss": A}),
    ("Epoch <E>, loss <A>, acc <B>%", RUNS, {"loss": A, "acc": B}),
    ("step <N>/100 | loss <A> | lr 1e-3 | tokens 12,345", OWN, {"loss": A, "lr": [0.001] * 3, "tokens": [12345] * 3}),
    ("step 1,0<E>0 loss <A>", (1010, 1020, 1030), {"loss": A}),
    (
        "{'step': Array(<N>, dtype=int32), 'a': Array(<A>, dtype=float32), 'b': np.float32(<B>), "
        "'c': tensor(<A>, device='xla:0', grad_fn=<MeanBackward0>), 'd': '<B>', 'e': Array([<A>, <B>])}",
        OWN,
        {"a": A, "b": B, "c": A, "d": B},
    ),
    ("{'loss': '<A>', 'epoch': '0.<E>'}\n{'eval_loss': '<B>', 'epoch': '0.<E>'}", RUNS, {"loss": A, "eval_loss": B}),
    ('{"loss":<A>,"step":<N>,"time":1798940339.<E>}', OWN, {"loss": A}),
    (
        "I0103 01:39:4<E>.123456 1402 metric_logger.py:196] completed step: <N>, TFLOP/s/device: <B>, loss: <A>",
        OWN,
        {"TFLOP/s/device": B, "loss": A},
    ),
    ("I0103 01:39:4<E>.123456 1402 logging_writer.py:48] [<N>] train_loss=<A>", OWN, {"train_loss": A}),
    ("2027-01-03 01:39:4<E>,123 - __main__ - INFO - Step <N> loss <A> (0.<E> sec)", OWN, {"loss": A}),
    ("\x1b[32mstep: <N>\x1b[0m  loss: <A>  memory: 3<B>GiB(4<B>%)", OWN, {"loss": A}),
    ("iteration  <N>/ 500 | lm loss: <A>E+00 | number of nan iterations:   0 |", OWN, {"lm loss": A}),
    ("Step... (<N> / 500 | Loss: <A>, Learning Rate: <B>)", OWN, {"Loss": A, "Learning Rate": B}),
    ("| Training Device=xla:0/3 Epoch=1 Step=<N> Loss=<A> Time=07:29:3<E>", OWN, {"Loss": A}),
    ("Training loss (for 1 batch) at step <N>: <A>\nSeen so far: 3<N> samples", OWN, {"Training loss": A}),
    ("The loss is <A> after <N> steps", OWN, {"loss": A}),
    ("Train Epoch: <E> [<N>/60000 (<E>%)]\tLoss: <A>", RUNS, {"Loss": A}),
    ("[0] batch=32 loss=<A>", RUNS, {"loss": A}),
    ("step <N> loss <A>, best_loss=inf, no NaN found", OWN, {"loss": A}),
    ("Episode <E>, steps <N>, reward <B>", RUNS, {"reward": B}),
    (" <N>%|█| <N>/100 [00:01<00:09, 9.1it/s, acc=<A>, loss=1<E>", RUNS, {"acc": A}),
    ("tokens/step: 4096 | step: <N> | loss: <A>", OWN, {"tokens/step": [4096] * 3, "loss": A}),
    ("loss <A> time/step 1<E> best_step <N>", RUNS, {"loss": A}),
    ("warmup_step 5 | trainer/global_step <N> | loss <A>", OWN, {"loss": A}),
    ("train/step=<N> loss=<A> start_time=179000000<E>.5 send_time=<B>", OWN, {"loss": A, "send_time": B}),
    ("step <N> loss [<A> <A> <A>] acc Array([<B>, <B>], dtype=float32)", OWN, {"loss": A, "acc": B}),
    ("step <N> loss [<E>. 7. ]", OWN, {"loss": (4, 4.5, 5)}),
    ("[Step <N>] Train / Test accuracy: <A> / <B>.", OWN, {"Train accuracy": A, "Test accuracy": B}),
    (" <N>%|█| <N>/100 [00:01<00:09, 9.1it/s, avg. loss [<E>-<N>]: <A>]", RUNS, {"avg. loss": A}),
    ("step <N> file=<W>.txt prompt='<W> test' task=task_<W> loss=<A>", OWN, {"loss": A}),
    ('{"step": <N>, "task": "<W>", "loss": <A>}', OWN, {"loss": A}),
    ("step: <N> | task: <W> | loss: <A>", OWN, {"loss": A}),
    ("step <N> loss=<A> best val_loss=<B>", OWN, {"loss": A, "best val_loss": B}),
    ("Best so far: val_loss=<A>, acc=<B>", RUNS, {"best/val_loss": A, "best/acc": B}),
    # Two of the same name.
    ("loss: <A>\nloss: <B>", RUNS, {"loss": A, "loss (2)": B}),
    ("step <N> split=train loss=<A>\nstep <N> split=val loss=<B>", OWN, {"train loss": A, "val loss": B}),
    ("step <N> net=actor loss=<A>\nstep <N> net=critic loss=<B>", OWN, {"net actor/loss": A, "net critic/loss": B}),
    ("[train] step <N> loss <A>\n[eval] step <N> loss <B>", OWN, {"loss": A, "eval/loss": B}),
    ('{"step": <N>, "loss": <B>, "split": "val"}\n{"step": <N>, "loss": <A>}', OWN, {"loss": A, "val/loss": B}),
    ("step <N> | train: loss <A> | eval: loss <B>", OWN, {"loss": A, "eval/loss": B}),
    ("step <N>: train loss <A>, val loss <B>", OWN, {"train loss": A, "val loss": B}),
    ("actor step <N> loss <A>\ncritic step <N> loss <B>", OWN, {"loss": A, "critic/loss": B}),
    ("step <N> loss <A>\nstep <N> loss <B>", OWN, {"loss": A, "loss (2)": B}),
    ("step <N> loss <A>\nstep <N> loss <A> (the best so far)", OWN, {"loss": A}),
    ("step <N> layer 0 norm=<A>\nstep <N> layer 1 norm=<B>", OWN, {"layer 0/norm": A, "layer 1/norm": B}),
    ("loss: <A>\nValidation:\n  loss: <B>\n  acc: <A>", RUNS, {"loss": A, "validation/loss": B, "validation/acc": A}),
]


@pytest.mark.parametrize(("text", "steps", "expected"), FORMATS, ids=[text[:40] for text, *_ in FORMATS])
def test_a_format(text, steps, expected):
    assert read(text) == {name: list(zip(steps, values)) for name, values in expected.items()}


@pytest.mark.parametrize(
    "text",
    [
        "batch_size=32, lr=0.001, steps=100, clip=inf\ndropout: 0.1",
        "Saved step <N> to /tmp/run_<N> (size: <B> MB) in <A> s, on 2027-01-0<E> at 12:0<E>:00",
        "step <N>: version 0.10.<E>, eta: <B>, ETA 0:0<E>, shape=(<E>, 8), grid: <E>x8, train.py:<N>, host=10.0.0.<E>",
        "Loaded <N> examples, took <A>",
        "{'step': <N>, 'event_type': 'save', 'wait_start_time': 179000000<E>.1, 'wait_duration_secs': <A>}",
        "Will stop if loss is NaN\nChecking for loss NaN: passed\nstep <N> | loss nan: False",
        " <N>%|██   | <N>/100 [00:0<E><00:09, <B>it/s]",
    ],
)
def test_what_is_no_metric_gets_no_curve_even_while_the_run_advances(text):
    assert read(text) == {}


def test_a_name_that_comes_again_while_the_run_stands_still_gets_no_curve():
    out = Output()
    for n in range(30):
        print(f"layer {n}: params={100 * n}, std={n / 7}\nConfig(step=0, lr={n / 9}, loss_scale={n}.0)", file=out)
    print("final loss: 0.3", file=out)
    assert out.curves == {}


def test_without_any_steps_a_loss_is_counted_by_its_lines_or_its_epochs():
    out = Output()
    for n in range(3):
        print("loss:", A[n], file=out)
    for n in range(3):
        print(f"Epoch {n + 5}: score {B[n]}", file=out)
    assert out.curves == {"loss": list(enumerate(A)), "score": list(enumerate(B, 5))}


def test_a_line_from_before_the_step_was_recognised_is_of_step_0():
    out = Output()
    for progress, loss in zip([(29, 1), (1, 2), (2, 2)], A):
        out.at(*progress)
        print("loss:", loss, file=out)
    assert out.curves == {"loss": list(enumerate(A))}


@pytest.mark.parametrize("total", ["", "/234"])
def test_steps_that_begin_again_with_each_epoch_go_on(total):
    out, expected = Output(), []
    for step in range(3 * 234):
        out.at(step)
        if step % 234 % 100 == 0:
            print(f"epoch {step // 234} batch {step % 234}{total} loss {1 / (step + 1)}", file=out)
            expected.append((step, 1 / (step + 1)))
    assert out.curves == {"loss": expected}


def test_a_loss_that_is_nan_counts_at_once():
    out = Output()
    print("clip: nan\nstep 0: loss=nan", file=out)
    assert repr(out.curves) == "{'loss': [(0, nan)]}"


@pytest.mark.parametrize(
    "text", ["step 0 loss inf", "step 0 total_loss nan", "loss nan", "Train loss: nan", "step 0 loss [nan nan]"]
)
def test_a_training_loss_may_begin_with_a_value_that_is_not_finite(text):
    out = Output()
    out.at(0)
    print(text, file=out)
    (((step, value),),) = out.curves.values()
    assert step == 0 and not math.isfinite(value)


@pytest.mark.parametrize("name", ["val_loss", "| eval: loss", "episode_return", "step_time:", "prev_loss"])
@pytest.mark.parametrize("placeholder", ["nan", "inf"])
def test_any_other_curve_begins_with_its_first_finite_value(name, placeholder):
    out = Output()
    for step, value in enumerate([placeholder, placeholder, 0.5, "nan"]):
        print(f"step {step} loss {step}.5 {name} {value}", file=out)
    assert len(out.curves.pop("loss")) == 4 and repr(list(out.curves.values())) == "[[(2, 0.5), (3, nan)]]"


@pytest.mark.parametrize("text", ["best_loss ", "best val_loss=", "Best so far: val_loss=", "Best loss so far: "])
def test_the_best_so_far_is_never_infinite(text):
    out = Output()
    for step, value in enumerate(["inf", 0.5, "inf", 0.25]):
        out.at(step)
        print(f"{text}{value}", file=out)
    assert list(out.curves.values()) == [[(1, 0.5), (3, 0.25)]]


@pytest.mark.parametrize("text", ["step {} loss {}", "loss: {1}"])
def test_many_lines_in_each_step_share_a_curve(text):
    out, points = Output(), [(n // 4, n + 0.5) for n in range(12)]
    for step, value in points:
        out.at(step)
        print(text.format(step, value), file=out)
    assert out.curves == {"loss": points}


def test_episodes_that_end_together_share_a_curve():
    out, points = Output(), [(40, 10), (40, 11), (52, 13), (80, 20), (80, 24)]
    for step, value in points:
        print(f"global_step={step}, episodic_return=[{value}.]", file=out)
    assert out.curves == {"episodic_return": points}


def test_the_batches_of_an_evaluation_are_at_the_runs_step():
    out = Output()
    points = [(step, batch + 0.5) for step in (1000, 2000) for batch in (1, 2, 3)]
    for step, value in points:
        out.at(step)
        print(f"Validation step {int(value)}/3 loss {value}", file=out)
    assert out.curves == {"validation/loss": points}


@pytest.mark.parametrize(("batches_per_step", "held_out"), [(1, 5), (1, 6), (2, 5)])
def test_a_bar_without_steps_is_an_evaluation(batches_per_step, held_out):
    out, expected, step = Output(), {"loss": [], "eval/loss": []}, 0
    out.at(step)
    for epoch in range(3):
        for batch in (bar := tqdm.trange(6, file=out, mininterval=0, leave=False)):
            out.at(step := step + ((batch + 1) % batches_per_step == 0 or not epoch + batch))
            bar.set_postfix(loss=6 * epoch + batch + 0.5)
            expected["loss"].append((step, 6 * epoch + batch + 0.5))
        for batch in (bar := tqdm.trange(held_out, file=out, mininterval=0, leave=False)):
            bar.set_postfix(loss=batch + 0.25)
            expected["eval/loss"].append((step, batch + 0.25))
    assert out.curves == expected


@pytest.mark.parametrize("knows_steps", [True, False])
@pytest.mark.parametrize("interval", [0, 100])
@pytest.mark.parametrize("where", ["postfix", "description"])
def test_tqdm(where, interval, knows_steps):
    out = Output()
    with tqdm.trange(12, file=out, mininterval=interval) as bar:
        for step in bar:
            if knows_steps:
                out.at(step)
            bar.set_postfix(loss=step + 0.5) if where == "postfix" else bar.set_description(f"loss {step + 0.5}")
            assert step == 0 or out.curves["loss"][-1] == (step, step + 0.5)  # before the bar is drawn again
    assert out.curves == {"loss": [(step, step + 0.5) for step in range(12)]}


def test_keras_bars_go_on_over_epochs_and_evaluate_has_its_own():
    out = Output()

    def draw(count, tail):
        bar = f"\x1b[1m{count:2}/10\x1b[0m \x1b[32m{'━' * 2 * count}\x1b[0m\x1b[37m{'━' * (20 - 2 * count)}\x1b[0m"
        out.write("\b" * 60 + f"\r{bar} \x1b[1m1s\x1b[0m {count}ms/step - {tail}")

    for epoch in range(2):
        print(f"Epoch {epoch + 1}/2", file=out)
        for count in (1, 6, 5, 10):  # its threads may overtake each other
            draw(count, f"loss: {10 * epoch + count}.5000")
        draw(10, f"loss: {10 * epoch + 10}.5000 - val_loss: {epoch + 1}.0000e-04\n")
    draw(2, "loss: 0.7500"), draw(1, "loss: 0.8000"), draw(10, "loss: 0.2500\n")
    assert out.curves == {
        "loss": [(step, step + 0.5) for step in (1, 6, 10, 11, 16, 20)],
        "val_loss": [(10, 1e-4), (20, 2e-4)],
        "eval/loss": [(2, 0.75), (10, 0.25)],
    }


def test_numbers_come_back_as_python_prints_them_however_the_text_is_cut():
    chance = random.Random(0)
    styles = [str, json.dumps, lambda row: " ".join(f"{name}={value!r}" for name, value in row.items())]
    for _ in range(60):
        style, wrap = chance.choice(styles), chance.choice([float, np.float64])
        wrap = float if style is json.dumps else wrap
        values = [chance.uniform(-1, 1) * 10 ** chance.randint(-12, 20) for _ in range(8)]
        values += chance.sample([math.nan, math.inf, -math.inf], 2)
        text, out = io.StringIO(), Output()
        handler = logging.StreamHandler(text)
        handler.setFormatter(logging.Formatter(chance.choice(["", "%(asctime)s %(filename)s:%(lineno)d] %(message)s"])))
        for step, value in enumerate(values):
            handler.emit(logging.makeLogRecord({"msg": style({"step": 3 * step, "top5/norm": wrap(value)})}))
        rest = text.getvalue()
        while rest:
            out.write(rest[: (size := chance.randint(1, 90))])
            rest = rest[size:]
        assert repr(out.curves) == repr({"top5/norm": [(3 * step, value) for step, value in enumerate(values)]})


def test_no_text_raises_and_curves_and_memory_are_bounded():
    chance, found = random.Random(0), set()
    reader = curves.Curves(lambda step, values: found.update(values))
    parts = [
        *" ,:=/|[]()'%-.",
        "step ",
        "epoch ",
        "loss",
        "eval",
        "nan",
        "inf",
        "1e999",
        "0.5",
        "7",
        "9" * 30,
        "s/step",
    ]
    for n in range(8000):
        reader.read("".join(chance.choices(parts, k=chance.randint(1, 12))).encode(), (n, 1))
    for step in range(3):
        for n in range(300):
            reader.read(f"step {step} m{n}_loss={step}.5".encode(), None)
    assert len(found) == curves.MOST_CURVES
    out = Output()
    for _ in range(1000):
        out.write("loss=0.1 " * 400)
    assert sum(len(text) for text, _ in out.lines._begun.values()) < 100_000
    out.write("\nloss=0.5\nloss=0.25\nloss=0.125\n")
    assert out.curves == {"loss": [(0, 0.5), (1, 0.25), (2, 0.125)]}


def test_the_lines_of_a_forked_child_are_echoed_whole_and_shown_once():
    async def play():
        echoes, kept = [], LogBuffer()
        capture = Capture(kept, 100, lambda _: None)
        capture.to_worker, writer = echoes.append, pipe.PipeWriter(capture.mark)
        os.dup2(capture.stdout, writer._fd)
        writer.send(pipe.Began("request", False))
        writer._echo_ended = mock.Mock()
        with writer.overheard(lambda *_: None):
            writer.write(pipe.STDOUT, b"parent\n")
            with mock.patch("os.getpid", return_value=-1):
                for part in (b"step 1 ", b"loss 0.5", b"\n"):
                    writer.write(pipe.STDOUT, part)
        capture._read_stdout()
        shown = capture.last_output()
        capture.close(), os.close(writer._fd)
        return echoes, shown

    echoes, shown = asyncio.run(play())
    assert echoes == [pipe.Echo(pipe.FORKED, b"step 1 loss 0.5\n"), pipe.Echo()]
    assert shown == "parent\nstep 1 loss 0.5\n"


@pytest.mark.parametrize("name", ["step", "iter", "iteration", "train/global_step", "trainer/global_step"])
def test_a_step_among_the_values_for_wandb_is_their_step_and_jaxs_events_are_left_out(name):
    with mock.patch("tpunb.scripts.metrics.hooks"):
        taps, heard = Taps(), mock.Mock()
    data = {name: 2000, "train/loss": 0.5, "tokens/step": 8, "jax/core/compile/jaxpr_trace_duration": 1.79e9}
    with taps.feeding(heard):
        taps._log_to_wandb(mock.Mock(), mock.Mock(resumed=False, disabled=False), data)
    assert [call.args for call in heard.tap.mock_calls] == [("train/loss", 0.5, 2000), ("tokens/step", 8, 2000)]


def test_printed_points_are_all_stored_and_copied_unless_they_are_doubles(monkeypatch):
    monkeypatch.setattr(recorder, "start_thread", lambda *args: None)
    backend, sent, copied = mock.Mock(lazy=None, queue=None), [], []
    log = recorder.Recorder(backend, "run", 0, 0, lambda entry: sent.append(json.loads(entry.line)), Earlier())
    log.copy = lambda step, when, values: copied.extend(values)
    log.tap("hparam/loss", 1.0, 0)
    for step in range(3):
        log.tap("acc", 0.5, step), log.tap_printed(step, {"loss": 0.5, "acc": 0.5})
    log.flush()
    assert sent[-1]["values"] == {"loss": [0.5] * 3, "acc": [0.5] * 3}
    assert copied == ["hparam/loss", *["acc"] * 3, *["loss"] * 3]


def entry(rank, name, points, **marks):
    steps, values = map(list, zip(*points.items()))
    columns = {"step": steps, "time": [1.0] * len(steps), "values": {name: values}}
    return {"type": "metrics", **columns, "tapped": True, **marks, "host": rank, "rank": rank}


def history_of(log):
    history = History({"time": 0})
    for one in log:
        history.add(one)
    return history


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    ("printed", "exact", "is_same"),
    [
        ("loss", "loss", True),
        ("Loss", "learning/loss", True),
        ("train loss", "Loss/train", True),
        ("val_acc", "eval/accuracy", True),
        ("loss", "eval/loss", False),
        ("loss", "aux_loss", False),
        ("critic/loss", "actor/loss", False),
    ],
)
def test_a_metric_that_also_comes_exactly_appears_once(printed, exact, is_same, order):
    log = [entry(1, printed, {0: 0.33}, printed=True), entry(0, exact, {0: 1 / 3})][::order]
    expected = {exact: 1 / 3} | ({} if is_same else {printed: 0.33})
    metrics = history_of(log).metrics
    assert {name: points[1, 0] for name in metrics for points in metrics[name].distinct().values()} == expected
    assert [(name, row[name]) for row in rows(log) for name in expected if name in row] == list(expected.items())
    latest = skim(b"{}\n" + b"".join(map(encode_entry, log)), ranks=2).latest
    assert latest == {name: (value, value) for name, value in expected.items()}


@pytest.mark.parametrize(
    ("exact", "steps", "expected"),
    [
        ("final/loss", [99], {"loss": 100, "final/loss": 1}),
        ("hparam/loss", [0], {"loss": 100, "hparam/loss": 1}),
        ("loss", [0, 99], {"loss (printed)": 100, "loss": 2}),
        ("loss", range(0, 100, 2), {"loss": 50}),
    ],
)
def test_a_few_exact_points_dont_stand_for_a_printed_curve(exact, steps, expected):
    log = [entry(rank, "loss", {step: 0.5}, printed=True) for step in range(100) for rank in range(4)]
    log = sorted(log + [entry(0, exact, {step: 0.25}) for step in steps], key=lambda one: one["step"])
    metrics = history_of(log).metrics
    assert {name: points.shape[1] for name in metrics for points in metrics[name].distinct().values()} == expected
    found = collections.Counter(name for row in rows(log) if row["rank"] == 0 for name in row if "loss" in name)
    assert found == expected
    latest = skim(b"{}\n" + b"".join(map(encode_entry, log)), ranks=4).latest
    assert latest == {name: (0.25, 0.25) if name == exact else (0.5, 0.5) for name in expected}


def test_a_printed_curve_comes_back_when_the_tracked_one_is_forgotten():
    tracked = entry(0, "loss", {0: 1.0, 1: 2.0}) | {"tapped": False}
    log = [entry(0, "loss", {0: 0.5, 1: 0.25}, printed=True), tracked, {"type": "forget", "names": ["loss"]}]
    assert (
        [row["loss"] for row in rows(log)] == history_of(log).metrics["loss"].distinct()[0][1].tolist() == [0.5, 0.25]
    )


@pytest.mark.parametrize(
    ("second", "count"), [({1: 0.9, 3: 0.7, 5: 0.5}, 1), ({1: 0.8}, 2), ({1: 0.9, 3: math.nan}, 2)]
)
def test_hosts_that_draw_a_bar_at_different_steps_share_a_curve_if_they_agree(second, count):
    log = [entry(0, "loss", {1: 0.9, 2: 0.8, 4: 0.6}, printed=True), entry(1, "loss", second, printed=True)]
    lines = history_of(log).metrics["loss"].distinct()
    assert len(lines) == count and (count == 2 or lines[1][0].tolist() == [1, 2, 4, 5])
