"""Fetches from agents that run in this process, on folders that change at chosen moments."""

import asyncio
import os
import random
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from tpunb.agent.files import Files
from tpunb.client.fetching.fetch import fetch
from tpunb.client.session import transfers
from tpunb.client.sync.project import Kind, Project
from tpunb.files import reading
from tpunb.model.errors import TpunbError
from tpunb.protocol.files import ReadFiles


class Hosts:
    """Stands in for a session. `before_read` runs before each part of a download, with that part's number."""

    def __init__(self, disks, capsys):
        self.disks, self._capsys, self.before_read = disks, capsys, lambda part: None
        blobs = SimpleNamespace(offer=lambda owner, parcel: parcel)
        self._agents = [Files(blobs, lambda disk=disk: str(disk)) for disk in disks]
        self.info = SimpleNamespace(hosts=[SimpleNamespace(host=host) for host in range(len(disks))])
        self.remote = SimpleNamespace(call=self._call, session_id="s")
        self.refresh, self.abandon, self.ranks = lambda: None, lambda _: None, lambda hosts: hosts

    def _call(self, ask, **_):
        rank, call, _ = vars(ask).values()
        if isinstance(call, ReadFiles):
            self.before_read(call.part)
        return asyncio.run(self._agents[rank].answer(call))

    def write(self, name, *texts):
        for disk, text in zip(self.disks, texts):
            (disk / name).parent.mkdir(parents=True, exist_ok=True)
            (disk / name).write_text(text)

    def fetch(self, path, dest=None, hosts=None, overwrite=False):
        self._capsys.readouterr()
        self.paths = fetch(self, path, dest, hosts, overwrite)
        return self._capsys.readouterr().out


@pytest.fixture
def hosts(tmp_path, monkeypatch, capsys):
    for name in ("0", "1", "here"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / "here")
    monkeypatch.setattr(reading, "PART_BYTES", 4)
    monkeypatch.setattr(transfers, "download", lambda remote, info, parcels: parcels)
    return Hosts([tmp_path / "0", tmp_path / "1"], capsys)


def local():
    return {str(path): path.read_text() for path in Path().rglob("[!.]*") if path.is_file()}


def test_a_file_that_is_replaced_before_every_part_arrives_in_one_version(hosts):
    def replace(part):
        hosts.write("next", str(part) * (13 + part))
        os.replace(hosts.disks[0] / "next", hosts.disks[0] / "w")

    hosts.write("w", "listed")
    hosts.before_read = replace
    assert hosts.fetch("w") == "Fetched 1 file (13 B) to w.\n"
    assert local() == {"w": "0" * 13}


@pytest.mark.parametrize("new", ["b" * 12, "b" * 5, "b" * 20, ""])
@pytest.mark.parametrize("moment", [1, 2])
def test_a_file_that_is_rewritten_in_place_is_read_again(hosts, new, moment):
    hosts.write("w", "a" * 12)
    hosts.before_read = lambda part: part == moment and hosts.write("w", new)
    hosts.fetch("w")
    assert local() == {"w": new}


def test_a_file_that_never_holds_still_is_not_delivered(hosts):
    hosts.write("out/w", "a" * 12)
    hosts.fetch("out")
    hosts.write("out/w", "b" * 12)
    hosts.before_read = lambda part: hosts.write("out/w", chr(ord("c") + part) * 12)
    with pytest.raises(TpunbError, match="Nothing was fetched. The hosts kept rewriting out/w.*%tpu_pause"):
        hosts.fetch("out", overwrite=True)
    assert local() == {"out/w": "a" * 12}


def test_a_file_that_is_half_written_is_said_to_be(hosts):
    with (hosts.disks[0] / "w").open("w", buffering=1) as file:
        file.write("header\n")
        assert "still writing w" in hosts.fetch("w")
        file.write("rest\n")
        hosts.before_read = lambda part: part == 1 and (file.write("more\n"), file.close())
        assert "still writing w" in hosts.fetch("w") and local() == {"w": "header\nrest\n"}
    hosts.before_read = lambda part: None
    with (hosts.disks[0] / "w").open():
        assert "still writing" not in hosts.fetch("w") and local() == {"w": "header\nrest\nmore\n"}


def test_a_growing_log_stays_one_current_file(hosts):
    hosts.write("log.csv", "1\n", "1\n")
    hosts.fetch("log.csv")
    hosts.write("log.csv", "1\n2\n3\n", "1\n2\n3\n4\n5\n")
    assert "only the start of log.csv" in hosts.fetch("log.csv") and local() == {"log.csv": "1\n2\n3\n4\n5\n"}
    assert hosts.fetch("log.csv").startswith("log.csv is already up to date.")


def test_a_file_under_its_old_name_goes_once_hosts_differ_or_agree(hosts):
    hosts.write("log.txt", "start", "start")
    hosts.fetch("log.txt")
    hosts.write("log.txt", "start 0", "start 1")
    out = hosts.fetch("log.txt")
    assert "to the current directory." in out and "Removed the outdated log.txt" in out
    assert local() == {"log.host-0.txt": "start 0", "log.host-1.txt": "start 1"}
    hosts.write("log.txt", "another run", "another run")
    with pytest.raises(TpunbError, match="already has log.host-0.txt and log.host-1.txt.*--overwrite"):
        hosts.fetch("log.txt")
    hosts.fetch("log.txt", hosts=[0], overwrite=True)
    assert local() == {"log.txt": "another run", "log.host-1.txt": "start 1"}


def test_a_file_of_the_users_is_never_removed(hosts):
    hosts.write("log.txt", "start", "start")
    hosts.fetch("log.txt")
    Path("log.txt").write_text("my notes")
    hosts.write("log.txt", "start 0", "start 1")
    assert "did not update or remove log.txt" in hosts.fetch("log.txt", overwrite=True)
    assert local()["log.txt"] == "my notes"
    hosts.write("new.txt", "theirs")
    hosts.before_read = lambda part: Path("new.txt").write_text("the")
    with pytest.raises(TpunbError, match="already has new.txt"):
        hosts.fetch("new.txt")
    assert local()["new.txt"] == "the"


@pytest.mark.parametrize("seed", range(5))
def test_without_overwrite_no_local_bytes_are_lost_and_each_hosts_bytes_arrive(hosts, seed):
    chance, texts = random.Random(seed), ["", ""]
    for _ in range(8):
        common = chance.choice(["", "a", "abcde"])
        texts = [text + common + chance.choice(["", "", "x", "y"]) for text in chance.choice([texts] * 4 + [["", ""]])]
        hosts.write("out/f.txt", *texts)
        before = local()
        try:
            hosts.fetch("out")
        except TpunbError:
            assert local() == before
            hosts.fetch("out", overwrite=True)
            before = {}
        after = local().values()
        assert all(any(new.startswith(old) for new in after) for old in [*before.values(), *texts])
        assert set(after) <= set(texts) and sorted(map(os.path.abspath, local())) == list(map(str, hosts.paths))


def test_a_checkpoint_that_is_deleted_meanwhile_is_left_out_whole(hosts):
    hosts.write("live/1/a", "1111")
    hosts.fetch("live")
    shutil.rmtree(hosts.disks[0] / "live/1")
    for name in ("2/a", "2/b", "2/c", "3.orbax-checkpoint-tmp/a"):
        hosts.write(f"live/{name}", "2222")
    hosts.write("live/note", "")
    hosts.before_read = lambda part: part == 1 and shutil.rmtree(hosts.disks[0] / "live/2")
    out = hosts.fetch("live", overwrite=True)
    assert local() == {"live/1/a": "1111", "live/note": ""}
    assert "deleted live/2/a, live/2/b and live/2/c during" in out and "Kept live/1/a from an earlier fetch" in out
    assert "not finished are left out: live/3.orbax-checkpoint-tmp." in out


def test_what_a_killed_fetch_left_goes_with_the_next(hosts):
    hosts.write("out/a", "a")
    Path("out/.tpunb-fetch-abc").mkdir(parents=True), Path("out/.tpunb-fetch-abc/0").write_text("half")
    hosts.fetch("out")
    assert local() == {"out/a": "a"}


@pytest.mark.parametrize(
    ("pattern", "dest", "expected"),
    [
        ("*.csv", None, ["a.csv", "b[1].csv"]),
        ("b[1].csv", None, ["b[1].csv"]),
        ("runs/*/c.csv", "got", ["got/x/c.csv", "got/y/c.csv"]),
        ("**/c.*", None, ["runs/x/c.csv", "runs/y/c.csv", "runs/y/c.txt"]),
        ("runs/[y]", None, ["y/c.csv", "y/c.txt"]),
    ],
)
def test_patterns(hosts, pattern, dest, expected):
    for name in ("a.csv", "b[1].csv", "b.txt", "runs/x/c.csv", "runs/y/c.csv", "runs/y/c.txt"):
        hosts.write(name, name)
    hosts.fetch(pattern, dest)
    assert sorted(local()) == expected
    with pytest.raises(TpunbError, match=r"No host has \*.npy"):
        hosts.fetch("*.npy")


def test_the_hosts_own_file_is_left_alone_on_a_shared_disk(hosts, capsys):
    shared = Hosts([Path.cwd()] * 2, capsys)
    shared.write("log.csv", "1\n")
    for path in ("log.csv", "*.csv"):
        assert "is already here" in shared.fetch(path, overwrite=True) and shared.paths == [Path.cwd() / "log.csv"]
    assert os.listdir() == ["log.csv"]
    shared.fetch("log.csv", "copy.csv")
    assert local() == {"log.csv": "1\n", "copy.csv": "1\n"}
    partly = Hosts([Path.cwd(), hosts.disks[1]], capsys)  # the notebook runs on host 0
    partly.write("log.csv", "1\n", "1\n2\n")
    partly.fetch("log.csv", overwrite=True)
    assert local()["log.csv"] == "1\n"


def test_fetched_files_are_not_synced_back_until_the_user_edits_them(hosts):
    for name in ("result.json", "mine.json", "edited.json", "made.py", "deep/history.csv"):
        hosts.write(name, "1")
    Path("mine.json").write_text("1")
    hosts.fetch("*")
    Path("edited.json").write_text("22")
    kinds = {os.path.relpath(entry.path): entry.kind for entry in Project(Path.cwd()).entries()}
    assert {name for name, kind in kinds.items() if kind.is_sent} == {"mine.json", "edited.json", "made.py"}
    assert kinds["result.json"] is kinds["deep/history.csv"] is Kind.FETCHED


def test_a_file_of_the_users_that_a_fetch_replaces_is_still_synced(hosts):
    Path("config.json").write_text("{}")
    hosts.write("best.json", "[1]")
    hosts.fetch("best.json", "config.json", overwrite=True)
    assert local() == {"config.json": "[1]"}
    assert [entry.kind.is_sent for entry in Project(Path.cwd()).entries()] == [True]


def test_files_from_another_path_are_not_outdated(hosts):
    hosts.write("a/log.txt", "a0", "a1")
    hosts.write("b/log.txt", "b", "b")
    hosts.fetch("a/log.txt")
    hosts.fetch("b/log.txt", overwrite=True)
    assert local() == {"log.host-0.txt": "a0", "log.host-1.txt": "a1", "log.txt": "b"}


def test_a_part_whose_answer_was_lost_is_sent_again(hosts):
    call = hosts.remote.call
    hosts.remote.call = lambda ask, **_: [call(ask), call(ask)][1]
    hosts.write("w", "abcdefghijklm")
    hosts.fetch("w")
    assert local() == {"w": "abcdefghijklm"}


def test_a_number_that_begins_like_another_is_a_version_of_its_own(hosts):
    hosts.write("best", "0.9", "0.95")
    hosts.fetch("best")
    assert local() == {"best.host-0": "0.9", "best.host-1": "0.95"}
