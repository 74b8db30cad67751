"""Feeding a run: `shard_batches` and Ray datasets."""

import pytest

import tpunb
from tests.support.slices import BLOCKS

SETUP = BLOCKS


@pytest.mark.parametrize("mesh", ["mesh", "blocks"])
@pytest.mark.parametrize(("spec", "rows"), [("'data'", 3), ("('data', 'model')", 4), ("'model'", 2), ("", 1)])
def test_every_host_gives_distinct_rows_whatever_the_mesh(tpu, mesh, spec, rows):
    tpu.run(f"""
target = NamedSharding({mesh}, P({spec}))
local = ({{"ids": 100 * n + host * {rows} + np.arange({rows}), "ones": (np.ones(({rows}, 2)),)}} for n in range(3))
batches = list(tpunb.shard_batches(local, target))
assert all(leaf.sharding == target for leaf in jax.tree.leaves(batches))
""")
    assert [batch["ids"].tolist() for batch in tpu.pull("batches")] == [
        list(range(100 * n, 100 * n + 4 * rows)) for n in range(3)
    ]


def test_a_leaf_with_too_few_dimensions_is_named(tpu):
    with pytest.raises(tpunb.RemoteError, match=r"batch\['y'\] has the shape \[4\].*pytree of shardings"):
        tpu.run("next(tpunb.shard_batches([{'x': np.ones((4, 4)), 'y': np.ones(4)}], x.sharding))")


def test_uneven_hosts_stop_together(tpu, capsys):
    tpu.run("n = len([b.sum() for b in tpunb.shard_batches([np.ones((4, 4))] * (5 - (host == 2)), x.sharding)])")
    assert tpu.eval("n") == [4] * 4 and "Host 2 ran out of data after 4 batches" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("batches", "message"),
    [
        ("[np.ones(3)]", r"3 rows on each of 4 hosts, and the global shape \[12\] doesn't divide"),
        ("[np.ones(4 if host else 8)]", r"differs between hosts: \[8\] on host 0 and \[4\] on host 1"),
        ("(np.ones(4 // (host != 1)) for _ in 'a')", "ZeroDivisionError"),
    ],
)
def test_bad_batches(tpu, batches, message):
    with pytest.raises(tpunb.RemoteError, match=message):
        tpu.run(f"list(tpunb.shard_batches({batches}, NamedSharding(blocks, P(('data', 'model')))))")
