"""`tpunb doctor`."""

from __future__ import annotations

import dataclasses
import json
import os
import sys
from argparse import Namespace

from tpunb.cli.clusters import say
from tpunb.cli.report import Report, check_destination
from tpunb.client.session.connector import ask_cluster
from tpunb.cluster.detect import placement
from tpunb.cluster.doctor import checks, probing
from tpunb.cluster.doctor.diagnostics import findings
from tpunb.cluster.doctor.examiner import examine_this_host
from tpunb.cluster.doctor.facts import HostFacts
from tpunb.cluster.local.running import running_ray
from tpunb.model.errors import TpunbError
from tpunb.protocol.notebook import ExamineSlices
from tpunb.views.detection import DetectionView
from tpunb.views.view import Table

_SHOWN_IF_INSTALLED = ("torch", "torch_xla")


class _Examination:
    """Runs the checks. What it prints also goes into `report`, and no check's failure keeps the others from running."""

    def __init__(self, python: str | None) -> None:
        self.report, self.is_well = Report(), True
        self._python, self._own_versions = python, checks.facts().versions
        self._is_for_torch = False  # whether the hosts have torch_xla's libtpu, on which JAX may not start

    def _say(self, text: str) -> None:
        say(text)
        self.report.add("checks.txt", text)

    def _fail(self, problem: object) -> None:
        self._say(f"PROBLEM: {problem}\n")
        self.is_well = False

    def detect(self) -> None:
        try:
            found = placement.place()
        except TpunbError as error:
            self.report.add("detection.txt", str(error))
            return self._fail(error)
        self._say(f"Environment: {found.method or 'none found'}\n")
        self.report.add("detection.txt", DetectionView(found, [], "The slices are listed in checks.txt.").text())

    def examine_cluster(self, address: str) -> bool:
        """Returns whether it has reached any host."""
        try:
            slices = ask_cluster(address, ExamineSlices(self._python))
        except TpunbError as error:
            self._fail(error)
            return False
        if not slices:
            self._fail(f"the cluster at {address} has no TPU slice. Run `tpunb up` on its hosts, or scale it up.")
        for examined in slices:
            if examined.found.missing:
                self._fail(f"{examined.found.incompleteness} Run `tpunb status` there.")
            self._judge(str(examined.found), examined.hosts)
        return bool(slices)

    def examine_this_machine(self) -> None:
        try:
            facts = examine_this_host(self._python)
        except TpunbError as error:
            return self._fail(error)
        self._judge("This machine", {0: facts})

    def examine_kernel(self) -> None:
        for failure in probing.probe(probing.OF_KERNEL):
            self._say(f"warning: {failure.describe('a kernel on this machine')}\n")

    def _judge(self, title: str, hosts: dict[int, HostFacts]) -> None:
        names = [
            name
            for name in self._own_versions
            if name not in _SHOWN_IF_INSTALLED or any(facts.versions[name] for facts in hosts.values())
        ]
        rows = ((n, f.hostname, f.chips, *(f.versions[name] or "none" for name in names)) for n, f in hosts.items())
        self._say(f"{title}\n{Table(('Worker', 'Machine', 'Chips', *names), rows).text()}")
        found = findings(hosts, self._own_versions)
        lines = [f"{'PROBLEM' if finding.is_fatal else 'warning'}: {finding.text}" for finding in found]
        lines = lines or ["All is well."]
        if any(facts.framework == "torch_xla" and facts.versions["libtpu"] for facts in hosts.values()):
            self._is_for_torch = True
            lines.append("This was checked for --backend torch_xla. JAX needs another version of libtpu.")
        self._say("\n".join(lines) + "\n")
        self.is_well &= not any(finding.is_fatal for finding in found)
        for worker, facts in hosts.items():
            self.report.add("hosts.jsonl", json.dumps({"slice": title, "worker": worker, **dataclasses.asdict(facts)}))

    def run_selftest(self, address: str | None, simulate: str | None) -> None:
        from tpunb.cli.selftest import selftest  # here, as it loads the whole client

        if self._is_for_torch and not simulate:
            return self._say("The self-test is skipped, as it uses JAX.")
        self.is_well &= selftest(address, simulate, self._python, self.report)


def doctor(args: Namespace) -> None:
    destination = None if args.report is None else check_destination(args.report)
    examination = _Examination(args.python)
    try:
        examination.detect()
        address = None if args.simulate else args.address or os.getenv("RAY_ADDRESS") or running_ray()
        if not (address and examination.examine_cluster(address)):
            examination.examine_this_machine()
        examination.examine_kernel()
        if args.selftest or destination:
            examination.run_selftest(args.address, args.simulate)
    finally:  # a report is most wanted when something hangs, and the user presses Ctrl-C
        if destination:
            names = examination.report.write(destination)
            say(f"\nWrote {destination}, with {', '.join(names)}.")
            say("Tokens and credentials are left out, but not names and paths. Read it before you share it.")
    sys.exit(not examination.is_well)
