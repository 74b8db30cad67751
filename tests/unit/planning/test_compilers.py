"""Compiler processes. The compiler inside them is a stand-in, so these tests need no libtpu."""

import psutil
import pytest

import tpunb
from tests.support.plan_target import job
from tests.support.processes import wait_until
from tpunb.client.programs.compiling import compile_plans
from tpunb.planning.compilers import Compilers


def test_two_meshes_for_one_type_give_two_plans_and_the_cells_output_shows_once(capsys):
    jobs = [job("print('said once')\nint(mesh['data'])", {"data": size}) for size in (1, 2, 4, 2)]
    assert [plan.memory.arguments for plan in compile_plans(jobs, None)] == [1, 2, 4, 2]
    assert capsys.readouterr().out == "said once\n"


def test_a_job_that_fails_or_dies_leaves_the_others_alone():
    news, jobs = (
        [],
        [
            job("int('x')"),
            job(
                "import os\nprint('said', os.sys.stdout.fileno() > 2)\nprint('last words', file=os.sys.stderr)\nos._exit(3)"
            ),
            job("int(7)"),
        ],
    )
    compilers = Compilers(news.append)
    for each in jobs:
        compilers.submit(each)
    wait_until(lambda: sum(item.result is not None for item in news) == 3)
    failed, died, fine = ({item.job_id: item.result for item in news}[each.id] for each in jobs)
    assert isinstance(failed, tpunb.RemoteError) and "invalid literal" in str(failed)
    assert "ended with status 3 while compiling" in str(died) and "last words" in str(died)
    assert "said True\n" in [item.output for item in news]
    assert fine.memory.arguments == 7


def test_the_first_error_ends_the_other_compilers(tmp_path):
    slow = job(
        f"import os, time\nopen('{tmp_path}/new', 'w').write(str(os.getpid()))\nos.rename('{tmp_path}/new', '{tmp_path}/pid')\ntime.sleep(600)"
    )
    failing = job(f"import os, time\nwhile not os.path.exists('{tmp_path}/pid'): time.sleep(0.02)\nint('x')")
    with pytest.raises(tpunb.RemoteError, match="invalid literal"):
        compile_plans([slow, failing], None)
    assert not psutil.pid_exists(int((tmp_path / "pid").read_text()))
