"""Ray's real autoscaler for KubeRay, with a stand-in for the Kubernetes API.

As a program, it takes the head's address and a RayCluster as JSON, and prints each number of replicas that it sets.
"""

import copy
import json
import sys
import time
from pathlib import Path

import yaml

from tests.support import REPOSITORY


def manifest(pod_type=None, accelerator=None, topology=None, hosts=None):
    """The shipped RayCluster, or the same for another type, changed as its comment says."""
    cluster = yaml.safe_load((REPOSITORY / "deploy/raycluster.yaml").read_text())
    cluster["metadata"]["namespace"] = "default"
    if pod_type:
        (group,) = cluster["spec"]["workerGroupSpecs"]
        group |= {"groupName": pod_type, "labels": {"ray.io/tpu-pod-type": pod_type}, "numOfHosts": hosts}
        selectors = group["template"]["spec"]["nodeSelector"]
        selectors.update(zip(selectors, (accelerator, topology)))
    return cluster


def autoscaler_environment(cluster):
    return {entry["name"]: entry["value"] for entry in cluster["spec"]["autoscalerOptions"]["env"]}


def head_environment(cluster):
    (container,) = cluster["spec"]["headGroupSpec"]["template"]["spec"]["containers"]
    return {entry["name"]: entry["value"] for entry in container["env"]}


def worker_environment(cluster):
    (container,) = cluster["spec"]["workerGroupSpecs"][0]["template"]["spec"]["containers"]
    return {entry["name"]: entry["value"] for entry in container["env"]}


class KubernetesApi:
    """Keeps a RayCluster, and has the pods that KubeRay's operator would make for it."""

    def __init__(self, cluster):
        self.cluster, self.groups = cluster, cluster["spec"]["workerGroupSpecs"]

    def get(self, path):
        if path.startswith("rayclusters/"):
            return copy.deepcopy(self.cluster)
        pods = [("head", "head", "headgroup")]
        for group in self.groups:
            name = group["groupName"]
            pods += [(f"{name}-{n}", "worker", name) for n in range(group["replicas"] * group["numOfHosts"])]
        items = [
            {
                "metadata": {"name": name, "labels": {"ray.io/node-type": kind, "ray.io/group": group}},
                "spec": {"containers": [{"name": "ray"}]},
                "status": {"containerStatuses": [{"name": "ray", "state": {"running": {}}}]},
            }
            for name, kind, group in pods
        ]
        return {"metadata": {"resourceVersion": "1"}, "items": items}

    def patch(self, path, payload, **options):
        for change in payload:
            *_, index, field = change["path"].split("/")
            self.groups[int(index)][field] = change["value"]
            print(json.dumps([self.groups[int(index)]["groupName"], field, change["value"]]), flush=True)
        return self.cluster


def autoscaler(api, gcs_client):
    from ray.autoscaler._private.kuberay.autoscaling_config import _derive_autoscaling_config_from_ray_cr
    from ray.autoscaler.v2.autoscaler import Autoscaler
    from ray.autoscaler.v2.instance_manager.cloud_providers.kuberay import cloud_provider
    from ray.autoscaler.v2.instance_manager.config import KubeRayConfigReader

    cloud_provider.KubernetesHttpApiClient = lambda namespace: api
    reader = KubeRayConfigReader(lambda: _derive_autoscaling_config_from_ray_cr(api.cluster))
    return Autoscaler("session", reader, gcs_client)


if __name__ == "__main__":
    from ray._raylet import GcsClient

    running = autoscaler(KubernetesApi(json.loads(Path(sys.argv[2]).read_text())), GcsClient(sys.argv[1]))
    while True:
        running.update_autoscaling_state()
        time.sleep(1)
