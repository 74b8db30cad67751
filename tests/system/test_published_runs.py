"""The estimates of a step's time and memory, against ten published training runs."""

import pytest

from benchmarks import step_times
from benchmarks.published_runs import RUNS
from tpunb.planning import step_time


@pytest.mark.no_cluster
def test_each_published_run_is_predicted_from_the_others_and_none_is_too_big():
    plans = step_times.plan_all()
    for run, plan, (low, high) in zip(RUNS, plans, step_times.predict_each_from_the_others(plans)):
        assert (low + high) / 2 == pytest.approx(run.seconds, rel=0.25) and low < run.seconds < high < 2 * low
        assert plan.fits is not False
    fitted = step_times.fit(plans, [run.seconds for run in RUNS])
    for plan in plans:
        generation = plan.type.generation
        assert step_time.efficiency_of(generation) == pytest.approx(fitted[generation.matrix_unit], abs=0.02)
