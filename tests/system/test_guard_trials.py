"""Random programs never give a wrong number, and right ones are never refused."""

import pytest

import tpunb
from tests.support import guard_trials
from tests.support.slices import PRELUDE


@pytest.fixture(scope="module")
def tpu():
    with tpunb.connect(simulate="v6e-16") as connected:
        connected.run(PRELUDE)
        yield connected


def test_seeded_programs_and_their_mutations(tpu):
    tally = guard_trials.run_trials(tpu, range(300))
    assert tally["right program, right values"] == 150
    assert tally["mutated, cell failed"] > 100 and tally["mutated, refused later"] > 5


def test_the_trials_notice_a_guard_that_lets_everything_pass(tpu):
    class Unguarded:
        def run(self, code):
            tpu.run(code, guard=False)

        def __getattr__(self, name):
            return getattr(tpu, name)

    # Only mistakes that can't leave a host waiting.
    seeds = [2 * n + 1 for n in range(200) if guard_trials.generate(n).mistake == "seed"]
    with pytest.raises(AssertionError, match="wrong `"):
        guard_trials.run_trials(Unguarded(), seeds)
