"""Which `--pip` environments stay on a host."""

import pytest

from tpunb.agent import pip_env


@pytest.fixture
def made(monkeypatch):
    """The environments that were made. Nothing is installed in them; tests on a cluster do that."""
    directories = []

    def create(directory, *_):
        directory.mkdir()
        directories.append(directory)

    monkeypatch.setattr(pip_env, "_create", create)
    return directories


def connect(root, connection, package):
    environments = pip_env.PipEnvironments(str(root), connection)
    environments.install(None, (package,), {})
    return environments


def end(environments):
    environments._in_use.close()  # as the agent's exit does


def test_a_connections_own_environment_stays_only_while_it_is_in_use(tmp_path, made):
    end(connect(tmp_path, "ended", "tiny"))
    alive = connect(tmp_path, "alive", "tiny")
    alive.install(None, ("tiny",), {})  # a restart
    end(connect(tmp_path, "latest", "tiny"))
    assert [directory.exists() for directory in made] == [False, True, True]


def test_pinned_environments_are_used_again_and_only_the_latest_few_stay(tmp_path, made):
    for number, version in enumerate([1, 1, 2, 3, 4, 5, 6]):
        end(connect(tmp_path, str(number), f"tiny=={version}"))
    assert len(made) == 6 and sum(directory.exists() for directory in made) == pip_env.KEPT_UNUSED + 1
    assert made[-1].exists() and len(list(tmp_path.glob("pip-*.lock"))) == pip_env.KEPT_UNUSED + 1
