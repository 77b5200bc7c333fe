import contextlib
import fcntl
import re
import signal
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from relay.util.files import decode_text, encode_like, temporary_folder
from relay.util.locks import is_held, lock, locked_file
from support.world import ROOT, write


def test_probes_of_a_free_lock_do_not_see_each_other(world):
    path = write(world.root / "locks/free", "")
    with ThreadPoolExecutor(6) as pool:
        assert not any(pool.map(is_held, [path] * 3000))


def test_a_lock_is_held_until_its_file_is_closed(world):
    path = world.root / "taken"
    with locked_file(path):
        assert is_held(path)
    assert not is_held(path)
    assert not is_held(world.root / "no such folder/lock")


@pytest.mark.parametrize("kind", [fcntl.LOCK_EX, fcntl.LOCK_SH])
def test_the_locks_of_hermes_and_of_earlier_releases_exclude_ours(world, kind):
    path = write(world.root / "taken", "")
    with path.open("rb") as theirs, path.open("rb") as ours:
        fcntl.flock(theirs, kind)
        assert not lock(ours.fileno(), wait=False)


def test_a_child_that_inherits_a_lock_keeps_it_after_its_parent_has_let_go(world):
    path = world.root / "taken"
    with locked_file(path) as file:
        child = subprocess.Popen(["cat"], stdin=subprocess.PIPE, pass_fds=[file.fileno()])
    with child:
        assert is_held(path)
    assert not is_held(path)


def test_a_lock_is_seen_where_a_sandbox_refuses_to_open_it_for_writing(world, monkeypatch):
    def open_in_a_sandbox(path, mode):
        if mode != "rb":
            raise PermissionError
        return open(path, mode)

    with locked_file(world.root / "taken"), monkeypatch.context() as patch:
        patch.setattr(Path, "open", open_in_a_sandbox)
        assert is_held(world.root / "taken")


def test_a_wait_for_a_lock_is_announced_first(world):
    path = world.root / "taken"
    with contextlib.ExitStack() as first:
        first.enter_context(locked_file(path))
        with locked_file(path, before_waiting=first.close):
            assert is_held(path)


def test_only_one_module_locks_files():
    sources = [path for top in ("relay", "hooks", "exporters", "wrapper") for path in (ROOT / top).rglob("*.py")]
    lockers = [path for path in sources if re.search(r"\b(flock|lockf|filelock)\b", path.read_text())]
    assert lockers == [ROOT / "relay/util/locks.py"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_text_is_read_and_saved_again_as_it_was(encoding):
    saved = "# é 記録\n".encode(encoding)
    assert decode_text(saved) == "# é 記録\n"
    assert encode_like(saved, decode_text(saved)) == saved


def killed_in(world, source):
    folder = world.root / "tmp"
    folder.mkdir()
    source = f"import os, pathlib, relay.util.files as files\ndie = lambda: os.kill(os.getpid(), 9)\n{source}"
    done = subprocess.run([sys.executable, "-P", "-c", source], cwd=folder, env=world.env | {"TMPDIR": str(folder)})
    assert done.returncode == -signal.SIGKILL
    return folder


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has files with no name")
def test_a_killed_write_leaves_no_part_behind(world):
    source = "files.write_atomically(pathlib.Path('a'), (die() if n else b'x' * 99_999 for n in range(2)))"
    assert list(killed_in(world, source).iterdir()) == []


def test_a_killed_process_loses_its_temporary_folder_and_a_live_one_keeps_it(world, monkeypatch):
    folder = killed_in(world, "with files.temporary_folder('work-') as made: (made / 'prompt').touch(); die()")
    assert len(list(folder.glob("work-*/prompt"))) == 1
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    other = write(folder / "work-of-another-program/notes", "").parent
    with temporary_folder("work-") as first, temporary_folder("work-") as second:
        assert set(folder.iterdir()) == {first, second, other}
    assert list(folder.iterdir()) == [other]
