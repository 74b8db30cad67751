"""A simulated slice is a real Ray cluster, although its nodes start without Ray's own agents."""


def test_a_task_with_a_runtime_environment_runs_on_the_node_that_it_asks_for(tpu):
    tpu.run(
        """
import subprocess
driver = '''
import os, ray
ray.init(logging_level="ERROR")
options = dict(runtime_env={"env_vars": {"ASKED": "for"}}, label_selector={"ray.io/tpu-worker-id": "2"})
look = ray.remote(lambda: os.environ["ASKED"] + " " + os.environ["TPU_WORKER_ID"]).options(**options)
print(len(ray.nodes()), ray.get(look.remote()))
'''
answer = subprocess.check_output([sys.executable, "-c", driver], text=True)
""",
        hosts=0,
    )
    assert tpu.pull("answer") == "5 for 2\n"
