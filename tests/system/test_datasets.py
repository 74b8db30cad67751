"""Ray datasets that were made outside the run."""

from tests.support.kernel import Kernel
from tpunb.cluster.local.local_cluster import LocalCluster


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
