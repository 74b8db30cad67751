"""How `tpunb up` finds a host's place."""

from tpunb.cluster.launch import up


def test_up_counts_hosts_and_not_tasks_and_keeps_slices_apart(monkeypatch):
    task = {"JOB_ID": 1, "STEP_NODELIST": "a[1-4]", "NTASKS": 16, "PROCID": 8, "LOCALID": 0}
    for name, value in (task | {"NODEID": 2, "STEP_NUM_NODES": 4}).items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    assert ((found := up.find_place(up.Options())).process_id, found.process_count) == (2, 4)
    assert len({up.slice_name(f"{'long' * 20}-workers-{n}-0") for n in range(2)}) == 2
