"""Synced files on a disk that several workers share."""

from pathlib import Path

import pytest

from tpunb.files import disk


def test_a_write_survives_another_worker_removing_its_empty_directory(tmp_path, monkeypatch):
    write_bytes = Path.write_bytes

    def after_a_delete(path, data):
        monkeypatch.undo()
        disk.delete(tmp_path, "project/old.py")
        assert not path.parent.exists()
        write_bytes(path, data)

    monkeypatch.setattr(Path, "write_bytes", after_a_delete)
    disk.write(tmp_path, "project/new.py", b"a = 1")
    assert {path.name: path.read_text() for path in (tmp_path / "project").iterdir()} == {"new.py": "a = 1"}


def test_a_file_in_the_place_of_a_directory_is_an_error(tmp_path):
    (tmp_path / "project").touch()
    with pytest.raises(FileExistsError):
        disk.write(tmp_path, "project/new.py", b"")
