"""Turns facts about the hosts into findings that say what is wrong and what to do."""

from __future__ import annotations

import fnmatch
from collections.abc import Mapping, Sequence
from typing import TypeVar

from tpunb.cluster.doctor.facts import Finding, Holder, HostFacts
from tpunb.model.grouping import group_by_value
from tpunb.model.hosts import name_hosts
from tpunb.process.machine.oom import RAY_MONITOR_VARIABLE

Target = TypeVar("Target")
_AGAINST_NOTEBOOK = {
    "Python": "Functions and classes can't be sent between them",
    "ray": "Datasets and jobs need the same",
    "tpunb": "This machine's is shipped to them, but run `tpunb down` and `tpunb up` to match",
}


def to_reach(listening: Sequence[list[Target]], position: int) -> list[Target]:
    """Returns the targets that the host at `position` should try to reach.

    Each host tries only the first host and the next one, so the work grows linearly with the number of hosts.
    """
    others = {0, (position + 1) % len(listening)} - {position}
    return [target for other in others for target in listening[other]]


def describe_holder(holder: Holder) -> str:
    """Says which process holds the chips, and what the user can do about it."""
    what = ", ".join(holder.paths)
    if not holder.pid:
        return f"another user's process holds {what}. Find it with `sudo lsof {holder.paths[0]}`, and end it"
    remedy = "End it, if it is yours to end"
    if "ipykernel" in holder.command or "kernel_launcher" in holder.command:
        remedy = "That is a notebook's kernel, perhaps this one: restart it, and use JAX only in %%tpu cells"
    return f"process {holder.pid} (`{holder.command}`) holds {what}. {remedy}"


def _comparable(name: str, version: str | None) -> str | None:
    """Returns the part of a version that must match: major and minor for Python, and all of it for a package."""
    return ".".join(version.split(".")[:2]) if version and name == "Python" else version


def _versions(hosts: Mapping[int, HostFacts], notebook: Mapping[str, str | None]) -> list[Finding]:
    """Finds versions that differ among the hosts, or between the hosts and the notebook."""
    found = []
    for name in hosts[min(hosts)].versions:
        groups = group_by_value(
            {worker: _comparable(name, facts.versions.get(name)) for worker, facts in hosts.items()}
        )
        if name.startswith("torch") and all(facts.framework == "jax" for facts in hosts.values()):
            continue  # torch may be there to load data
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
    """Returns whether `version` meets a framework's pin, such as `0.0.42.*`."""
    return fnmatch.fnmatch(f"{version}.0", f"{wanted.rstrip('.*')}.*")


def _problems(facts: HostFacts) -> list[tuple[bool, str]]:
    """Returns the problems of one host, each as whether it is fatal and its description."""
    found = [(True, describe_holder(holder)) for holder in facts.holders]
    libtpu = facts.versions.get("libtpu")
    if facts.chips and not libtpu:
        found.append((True, "there are chips, and no libtpu. Run `tpunb install-libtpu` in the workers' environment"))
    elif facts.chips and libtpu and facts.libtpu_wanted and not is_wanted_libtpu(libtpu, facts.libtpu_wanted):
        found.append(
            (False, f"libtpu is {libtpu}, and {facts.framework} was built for {facts.libtpu_wanted}. Install that")
        )
    torch, torch_xla = facts.versions.get("torch"), facts.versions.get("torch_xla")
    if facts.framework == "torch_xla" and torch_xla and (torch or "").split(".")[:2] != torch_xla.split(".")[:2]:
        remedy = "Install the `torch` extra, in an environment of its own"
        found.append(
            (True, f"torch_xla {torch_xla} needs torch of the same release, and has {torch or 'none'}. {remedy}")
        )
    if facts.lock_problem:
        found.append(
            (True, f"{facts.lock_problem}, and libtpu can't open it. If that user runs nothing, remove it with sudo")
        )
    if facts.proxies:
        remedy = "tpunb's workers bypass it for each other; for other programs, list the hosts in no_proxy"
        found.append((False, f"{', '.join(facts.proxies)} is set, which can hang JAX's start. {remedy}"))
    if facts.has_memory_monitor:
        danger = "When a cell fills the host's memory, it kills tpunb's agent, which has the protected copies"
        found.append((False, f"Ray's memory monitor is on. {danger}. Start every node with {RAY_MONITOR_VARIABLE}=0"))
    if facts.unreachable:
        found.append((True, f"there is no way to {', '.join(facts.unreachable)}. Allow all TCP between the hosts"))
    found += [(False, "t" + failure.describe()[1:].removesuffix(".")) for failure in facts.failed_hooks]
    return found


def findings(hosts: Mapping[int, HostFacts], notebook: Mapping[str, str | None]) -> list[Finding]:
    """Returns everything that is wrong. A problem that several hosts share is reported once.

    `hosts` maps worker ids to their facts, and `notebook` maps package names to the versions on this machine.
    """
    workers: dict[tuple[bool, str], list[int]] = {}
    for worker, facts in hosts.items():
        for problem in _problems(facts):
            workers.setdefault(problem, []).append(worker)
    found = _versions(hosts, notebook)
    for (is_fatal, text), ids in workers.items():
        where = name_hosts(ids, "worker") + (f" ({hosts[ids[0]].hostname})" if len(ids) == 1 else "")
        found.append(Finding(is_fatal, f"On {where}, {text}."))
    return found
