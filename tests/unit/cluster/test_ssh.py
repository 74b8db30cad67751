"""What `tpunb up --ssh` installs."""

import re
import tomllib

from tests.support import REPOSITORY
from tpunb.cluster.launch import ssh


def test_up_installs_every_dependency():
    needed = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]["dependencies"]
    script = ssh.install_script(None, [])
    assert all(re.search(rf" '?{re.match('[a-z]+', name)[0]}[\[= ]", script) for name in needed), script
