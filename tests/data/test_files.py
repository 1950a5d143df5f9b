"""Locks, and paths that look like patterns."""

import errno
import fcntl
import subprocess
import sys
import threading

import pytest

from bert_recipe import UserError, files


def test_a_held_lock_is_refused_and_keeps_its_contents_until_its_holder_is_killed(tmp_path):
    path = tmp_path / "new/.lock"
    hold = "import sys, bert_recipe.files as f\nwith f.locked(sys.argv[1]): print(flush=True); input()"
    with subprocess.Popen(
        [sys.executable, "-c", hold, path], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as holder:
        holder.stdout.readline()
        path.write_text("the holder")
        with pytest.raises(UserError, match="Busy"), files.locked(path, "Busy"):
            pass
        assert path.read_text() == "the holder"
        holder.kill()
    with files.locked(path, "Busy"), pytest.raises(UserError, match="Again"), files.locked(path, "Again"):
        pass


def test_without_a_message_the_lock_is_waited_for(tmp_path):
    events = []

    def wait():
        with files.locked(tmp_path / "lock"):
            events.append("second")

    with files.locked(tmp_path / "lock"):
        (thread := threading.Thread(target=wait)).start()
        thread.join(0.2)
        events.append("first")
    thread.join()
    assert events == ["first", "second"]


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_file_system_without_locks_gets_a_warning(tmp_path, monkeypatch, caplog, code):
    def flock(*_):
        raise OSError(code, "No locks")

    monkeypatch.setattr(fcntl, "flock", flock)
    with files.locked(tmp_path / "lock", "Busy"):
        assert "cannot be locked (No locks)" in caplog.text
