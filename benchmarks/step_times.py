"""Fits the constants of `tpunb/planning/step_time.py` to the published runs, and predicts each from the other nine."""

import numpy as np

from benchmarks.published_runs import RUNS, cell
from tpunb.backends.specs import PLAN_TARGET
from tpunb.client.programs.compiling import compiling
from tpunb.model.generations import parse_type
from tpunb.model.units import format_bytes
from tpunb.planning.meshes import fit_mesh
from tpunb.planning.records import PlanJob
from tpunb.planning.step_time import Efficiency, likely_seconds
from tpunb.transport.serialization import pack

UNITS = (128, 256)


def plan_all():
    """The plan of each run, from one compiler process."""
    jobs = []
    for number, run in enumerate(RUNS):
        kind = parse_type(run.type)
        mesh = fit_mesh({"data": -1, "model": run.model_axis}, kind)
        variables = pack({}, "")
        jobs.append(PlanJob(str(number), PLAN_TARGET, kind, mesh, (), cell(number), variables, is_candidate=True))
    with compiling([jobs], None, "Planning") as results:
        return [result for _, result in results]


def fit(plans, seconds):
    """The efficiencies, by the size of the matrix unit, with the least squared relative error."""
    terms, unexplained = [], []
    for plan, measured in zip(plans, seconds):
        work, unit = plan.estimate.work, plan.type.generation.matrix_unit
        terms.append(np.array([*(work.products * (unit == size) for size in UNITS), work.kernels]) / measured)
        unexplained.append(1 - (work.memory / Efficiency(1, 1).memory + work.exposed) / measured)
    *products, kernels = 1 / np.linalg.lstsq(np.array(terms), np.array(unexplained))[0]
    return {unit: Efficiency(float(share), float(kernels)) for unit, share in zip(UNITS, products)}


def predict_each_from_the_others(plans):
    ranges = []
    for left_out, plan in enumerate(plans):
        others = [number for number in range(len(plans)) if number != left_out]
        fitted = fit([plans[number] for number in others], [RUNS[number].seconds for number in others])
        ranges.append(likely_seconds(plan.estimate.work, fitted[plan.type.generation.matrix_unit]))
    return ranges


def main():
    plans = plan_all()
    print(f"Fitted to all rows: {fit(plans, [run.seconds for run in RUNS])}\n")
    print("| Model | Slice | Published | Predicted | Error of the middle | Estimated HBM |\n|---|---|--:|--:|--:|--:|")
    for run, plan, (low, high) in zip(RUNS, plans, predict_each_from_the_others(plans)):
        error = (low + high) / 2 / run.seconds - 1
        least, most, capacity = map(format_bytes, (*plan.memory.peak_range, plan.memory.capacity))
        memory = f"{least.split()[0]} to {most.split()[0]} of {capacity}"
        print(
            f"| {run.model.name} | {run.type} | {run.seconds:.3g} s | {low:.3g} to {high:.3g} s | {error:+.0%} | {memory} |"
        )


if __name__ == "__main__":
    main()
