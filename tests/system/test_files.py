"""Files are replaced whole, locked against other runs, and checked when they are read back."""

import os

import pytest

from prompt_lookup.system import cache_folder
from prompt_lookup.system.files import locked, remove_leftovers, replacing


def test_a_file_is_replaced_whole_and_privately_or_not_at_all(tmp_path):
    (path := tmp_path / "a").write_text("old")
    with pytest.raises(KeyboardInterrupt), replacing(path) as file:
        file.write(b"half")
        raise KeyboardInterrupt
    assert path.read_text() == "old" and os.listdir(tmp_path) == ["a"]
    with replacing(path) as file:
        file.write(b"new")
    assert path.read_text() == "new" and path.stat().st_mode & 0o777 == 0o600


def test_what_a_killed_save_left_is_removed_and_a_live_one_s_file_is_not(tmp_path):
    names = ".memory.dead.partial", ".memory.live.partial", ".other.dead.partial"
    for name in names:
        (tmp_path / name).write_text("x")
        if "dead" in name:
            os.utime(tmp_path / name, (0, 0))
    remove_leftovers(tmp_path, "memory")
    assert sorted(os.listdir(tmp_path)) == list(names[1:])


@pytest.mark.parametrize("name", ["a", ""], ids=["a file", "a folder"])
def test_a_lock_has_one_holder(tmp_path, name):
    (tmp_path / "a").touch()
    with locked(tmp_path / name), pytest.raises(BlockingIOError), locked(tmp_path / name):
        pass
    with locked(tmp_path / name):
        assert os.listdir(tmp_path) == ["a"]


def test_a_cached_file_that_is_damaged_or_renamed_is_not_read(tmp_path):
    cache_folder.store(path := tmp_path / "a", b"content")
    assert cache_folder.fetch(path) == b"content"
    (tmp_path / "b").write_bytes(path.read_bytes())
    path.write_bytes(path.read_bytes()[:-1])
    assert cache_folder.fetch(path) == cache_folder.fetch(tmp_path / "b") == b""
