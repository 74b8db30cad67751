"""The deployment files, and what Ray's real autoscaler makes of tpunb's demand."""

import importlib.metadata
import os
import re
import shlex
import tomllib
from pathlib import Path
from types import SimpleNamespace

import jsonschema
import pytest
import yaml
from ray.autoscaler.v2.instance_manager import config
from ray.autoscaler.v2.utils import ResourceRequestUtil
from ray.core.generated import autoscaler_pb2, common_pb2

from tests.support import REPOSITORY, kuberay
from tpunb.cluster.autoscaling import Demand
from tpunb.model.generations import parse_type

DOCKERFILE = (REPOSITORY / "deploy/Dockerfile").read_text()
TYPES = {
    "v6e-16": (),
    "v6e-4": ("v6e-4", "tpu-v6e-slice", "2x2", 1),
    "v6e-64": ("v6e-64", "tpu-v6e-slice", "8x8", 16),
    "v5e-16": ("v5litepod-16", "tpu-v5-lite-podslice", "4x4", 4),
    "tpu7x-32": ("v7x-32", "tpu7x", "2x2x4", 4),
}


def cluster_state(demand):
    """What Ray's control store reports while the demand's placement group is pending."""
    apart = [(ResourceRequestUtil.PlacementConstraintType.ANTI_AFFINITY, "_PG_demand", "")]
    labels = [(key, common_pb2.LABEL_OPERATOR_IN, [value]) for key, value in demand.labels.items()]
    requests = [ResourceRequestUtil.make(bundle, apart, [labels] if labels else None) for bundle in demand.bundles]
    head = autoscaler_pb2.NodeState(
        node_id=b"head",
        instance_id="head",
        ray_node_type_name="headgroup",
        status=autoscaler_pb2.RUNNING,
        total_resources={"node:__internal_head__": 1},
    )
    gang = autoscaler_pb2.GangResourceRequest(requests=requests)
    return autoscaler_pb2.ClusterResourceState(node_states=[head], pending_gang_resource_requests=[gang])


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("name", TYPES)
def test_the_autoscaler_adds_exactly_the_slices_that_are_asked_for(name, count, monkeypatch):
    cluster = kuberay.manifest()
    groups = [kuberay.manifest(*changes)["spec"]["workerGroupSpecs"][0] for changes in TYPES.values()]
    cluster["spec"]["workerGroupSpecs"] = [group | {"maxReplicas": 5} for group in groups]
    for setting, value in kuberay.autoscaler_environment(cluster).items():
        monkeypatch.setattr(config, setting, int(value))
    state = cluster_state(Demand.of(parse_type(name), count, counts_hosts=True))
    reply = autoscaler_pb2.GetClusterResourceStateReply(cluster_resource_state=state)
    api = kuberay.KubernetesApi(cluster)
    autoscaler = kuberay.autoscaler(api, SimpleNamespace(get_cluster_resource_state=reply.SerializeToString))
    for _ in range(4):
        assert autoscaler.update_autoscaling_state()
    assert [group["replicas"] for group in api.groups] == [count * (other == name) for other in TYPES]


def test_the_image_installs_what_the_probes_need_and_the_manifests_ray():
    (install,) = re.findall(r"pip install (.*?) &&", DOCKERFILE)
    extras = re.search(r"\[(.*)\]", install)[1].split(",")
    offered = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert any(requirement.startswith("ray[default]") for extra in extras for requirement in offered[extra])
    assert any(re.match(r"aiohttp.cors;.*default", line) for line in importlib.metadata.requires("ray"))
    assert f"ARG RAY_VERSION={kuberay.manifest()['spec']['rayVersion']}\n" in DOCKERFILE
    copied = [word for line in re.findall("COPY (.*)", DOCKERFILE) for word in shlex.split(line)[:-1]]
    assert all((REPOSITORY / name).exists() for name in copied) and "wget" in DOCKERFILE


def refuse_unknown_fields(schema):
    """Kubernetes drops a field that the schema lacks, so a misspelling would have no effect."""
    if "properties" in schema:
        schema.setdefault("additionalProperties", False)
    for part in (*schema.get("properties", {}).values(), *([schema["items"]] if "items" in schema else ())):
        refuse_unknown_fields(part)
    return schema


def test_no_pod_has_rays_memory_monitor():
    for environment in (kuberay.head_environment, kuberay.worker_environment):
        assert environment(kuberay.manifest())["RAY_memory_monitor_refresh_ms"] == "0"


@pytest.mark.skipif("KUBERAY_CRD" not in os.environ, reason="KUBERAY_CRD names no copy of ray.io_rayclusters.yaml")
def test_the_manifest_follows_kuberays_schema():
    definition = yaml.safe_load(Path(os.environ["KUBERAY_CRD"]).read_text())
    (version,) = (version for version in definition["spec"]["versions"] if version["name"] == "v1")
    schema, cluster = refuse_unknown_fields(version["schema"]["openAPIV3Schema"]), kuberay.manifest()
    jsonschema.validate(cluster, schema)
    cluster["spec"]["workerGroupSpecs"][0]["numOfHost"] = 4
    with pytest.raises(jsonschema.ValidationError, match="numOfHost"):
        jsonschema.validate(cluster, schema)
