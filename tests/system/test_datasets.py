"""Ray datasets: how they are split between the hosts, and where they may be made."""

import numpy as np

import tpunb
from tests.support.kernel import Kernel
from tpunb.cluster.local.local_cluster import LocalCluster


def test_datasets_are_split_for_any_number_of_epochs(cluster):
    def numbers():
        import ray.data

        return ray.data.range(103, override_num_blocks=5)

    code = """
first = next(iter(tpunb.dataset("train").iter_batches(batch_size=2)))  # an epoch that is left early
epochs = [[b["id"].tolist() for b in tpunb.dataset("train").iter_batches(batch_size=10, drop_last=True)] for _ in "ab"]
whole = sorted(row["id"] for row in tpunb.dataset("test").iter_rows())
"""
    with tpunb.connect(cluster) as tpu:
        run = tpu.train(code, datasets={"train": numbers, "test": numbers}, dataset_config=["train"])
        for epoch in zip(*tpu.eval("epochs")):
            assert np.shape(epoch) == (4, 2, 10) and len(np.unique(epoch)) == 80
        assert tpu.eval("whole") == [list(range(103))] * 4
        assert "23 of 103 rows are dropped" in repr(run.dashboard())


def test_datasets_made_in_the_notebook_or_on_a_host(cluster):
    (simulation,) = [running for running in LocalCluster.running() if running.address == cluster]
    with Kernel(**simulation.driver_environment(), RAY_ADDRESS=cluster) as kernel:
        kernel.run(
            "%tpu_connect\nimport ray.data\nlazy, items = ray.data.range(8), ray.data.from_items([{'id': 5}] * 4)"
        )
        kernel.run("%%tpu --hosts 0\nimport ray.data\nremote = ray.data.range(4)")
        cell = kernel.run("""%%tpu_train --dataset a=lazy --dataset b=items --dataset c=remote --whole b
print([tpunb.reduce(sum(row["id"] for row in tpunb.dataset(name).iter_rows())) for name in "abc"])
""")
        assert cell.lines[-1] == "[hosts 0-3] [28, 80, 6]" and "finished" in cell.data("text/html")[0]
        kernel.run("%tpu_disconnect")
