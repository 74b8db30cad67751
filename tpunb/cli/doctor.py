"""`tpunb doctor`."""

from __future__ import annotations

import dataclasses
import os
import sys
from argparse import Namespace

from tpunb.cli.clusters import say
from tpunb.client.session.connector import ask_cluster
from tpunb.cluster.detect import placement
from tpunb.cluster.doctor import checks
from tpunb.cluster.doctor.diagnostics import findings
from tpunb.cluster.doctor.facts import HostFacts
from tpunb.cluster.local.running import running_ray
from tpunb.model.errors import TpunbError
from tpunb.protocol.notebook import ExamineSlices
from tpunb.views.view import Table


def _report(title: str, hosts: dict[int, HostFacts], here: HostFacts) -> bool:
    rows = (
        (n, facts.hostname, facts.chips, *(v or "none" for v in facts.versions.values())) for n, facts in hosts.items()
    )
    say(f"{title}\n{Table(('Worker', 'Machine', 'Chips', *here.versions), rows).text()}")
    found = findings(hosts, here.versions)
    say(
        "\n".join(f"{'PROBLEM' if finding.is_fatal else 'warning'}: {finding.text}" for finding in found)
        or "All is well."
    )
    say("")
    return not any(finding.is_fatal for finding in found)


def doctor(args: Namespace) -> None:
    here = dataclasses.replace(checks.facts(), holders=checks.holders())
    say(f"Environment: {placement.place().method or 'none found'}\n")
    well = []
    if address := None if args.simulate else args.address or os.getenv("RAY_ADDRESS") or running_ray():
        try:
            slices = ask_cluster(address, ExamineSlices())
            if not slices:
                say(f"PROBLEM: the cluster at {address} has no TPU slice. Run `tpunb up` on its hosts, or scale it up.")
                well.append(False)
            for examined in slices:
                found = examined.found
                if found.missing:
                    say(f"PROBLEM: {found.incompleteness} Run `tpunb status` there.")
                well += [_report(str(found), examined.hosts, here), not found.missing]
        except TpunbError as error:
            say(f"PROBLEM: {error}\n")
            well.append(False)
    if len(well) < 2:
        well.append(_report("This machine", {0: here}, here))
    if args.selftest:
        from tpunb.cli.selftest import selftest

        well.append(selftest(args.address, args.simulate))
    sys.exit(not all(well))
