"""What is wrong with some hosts, in words."""

from __future__ import annotations

import fnmatch
from collections.abc import Mapping, Sequence
from typing import TypeVar

from tpunb.cluster.doctor.facts import Finding, Holder, HostFacts
from tpunb.model.grouping import group_by_value
from tpunb.model.hosts import name_hosts

Target = TypeVar("Target")
_AGAINST_NOTEBOOK = {
    "Python": "Functions and classes can't be sent between them",
    "ray": "Datasets and jobs need the same",
    "tpunb": "This machine's is shipped to them, but run `tpunb down` and `tpunb up` to match",
}


def to_reach(listening: Sequence[list[Target]], position: int) -> list[Target]:
    """Each host tries the first and the next, so that the check stays linear."""
    return [target for other in {0, (position + 1) % len(listening)} - {position} for target in listening[other]]


def describe_holder(holder: Holder) -> str:
    what = ", ".join(holder.paths)
    if not holder.pid:
        return f"another user's process holds {what}. Find it with `sudo lsof {holder.paths[0]}`, and end it"
    remedy = "End it, if it is yours to end"
    if "ipykernel" in holder.command or "kernel_launcher" in holder.command:
        remedy = "That is a notebook's kernel, perhaps this one: restart it, and use JAX only in %%tpu cells"
    return f"process {holder.pid} (`{holder.command}`) holds {what}. {remedy}"


def _comparable(name: str, version: str | None) -> str | None:
    return ".".join(version.split(".")[:2]) if version and name == "Python" else version


def _versions(hosts: Mapping[int, HostFacts], notebook: Mapping[str, str | None]) -> list[Finding]:
    found = []
    for name in hosts[min(hosts)].versions:
        groups = group_by_value(
            {worker: _comparable(name, facts.versions.get(name)) for worker, facts in hosts.items()}
        )
        if len(groups) > 1:
            has = "; ".join(f"{version or 'none'} on {name_hosts(ids, 'worker')}" for version, ids in groups.items())
            # tpunb's code is shipped at connect, so its installed version matters only to `tpunb up`.
            remedy = "Install one version on all, as `tpunb up --ssh` does"
            found.append(Finding(name != "tpunb", f"The hosts differ in {name}: {has}. {remedy}."))
        elif name in _AGAINST_NOTEBOOK:
            theirs, ours = next(iter(groups)), _comparable(name, notebook.get(name))
            if theirs and ours and theirs != ours:
                text = f"The hosts have {name} {theirs}, and this machine has {ours}. {_AGAINST_NOTEBOOK[name]}."
                found.append(Finding(False, text))
    return found


def is_wanted_libtpu(version: str, wanted: str) -> bool:
    """Whether `version` meets a framework's pin, such as `0.0.42.*`."""
    return fnmatch.fnmatch(f"{version}.0", f"{wanted.rstrip('.*')}.*")


def _problems(facts: HostFacts) -> list[tuple[bool, str]]:
    found = [(True, describe_holder(holder)) for holder in facts.holders]
    libtpu = facts.versions.get("libtpu")
    if facts.chips and not libtpu:
        found.append((True, "there are chips, and no libtpu. Run `tpunb install-libtpu` in the workers' environment"))
    elif facts.chips and libtpu and facts.libtpu_wanted and not is_wanted_libtpu(libtpu, facts.libtpu_wanted):
        found.append(
            (False, f"libtpu is {libtpu}, and the framework was built for {facts.libtpu_wanted}. Install that")
        )
    if facts.lock_problem:
        found.append(
            (True, f"{facts.lock_problem}, and libtpu can't open it. If that user runs nothing, remove it with sudo")
        )
    if facts.proxies:
        remedy = "tpunb's workers bypass it for each other; for other programs, list the hosts in no_proxy"
        found.append((False, f"{', '.join(facts.proxies)} is set, which can hang JAX's start. {remedy}"))
    if facts.unreachable:
        found.append((True, f"there is no way to {', '.join(facts.unreachable)}. Allow all TCP between the hosts"))
    return found


def findings(hosts: Mapping[int, HostFacts], notebook: Mapping[str, str | None]) -> list[Finding]:
    """`hosts` is by worker id."""
    workers: dict[tuple[bool, str], list[int]] = {}
    for worker, facts in hosts.items():
        for problem in _problems(facts):
            workers.setdefault(problem, []).append(worker)
    found = _versions(hosts, notebook)
    for (is_fatal, text), ids in workers.items():
        where = name_hosts(ids, "worker") + (f" ({hosts[ids[0]].hostname})" if len(ids) == 1 else "")
        found.append(Finding(is_fatal, f"On {where}, {text}."))
    return found
