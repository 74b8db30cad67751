"""Prints this pod's coordinator address, process count and process id as JSON, using JAX's Kubernetes detector."""

from __future__ import annotations

import json
import sys

from tpunb.backends.jax.private import kubernetes_detector


def main() -> None:
    job = kubernetes_detector()
    try:
        job.is_env_present()  # which also loads the pod's credentials
        print(json.dumps([job.get_coordinator_address(None, None), job.get_process_count(), job.get_process_id()]))
    except Exception as error:
        sys.exit(f"{type(error).__name__}: {error}")
