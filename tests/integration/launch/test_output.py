"""The launcher's output, when its reader does not keep up."""

import select
import socket
import subprocess

import pytest

from tests.cluster import COMMAND, PATIENCE, until

SCRIPT = """
import os, pathlib, time, groupcomm
with groupcomm.join() as group:
    group.sync(None)
    if group.task == "w0":
        for _ in range(50):
            print("x" * 999, flush=True)
        group.barrier()
        group.sync(None, wait_for=2)
        pathlib.Path("replaced").touch()
    elif not os.path.exists("first"):
        pathlib.Path("first").touch()
        while not os.path.exists("stalled"):
            time.sleep(0.01)
        os.kill(os.getpid(), 9)
"""


def test_a_job_heals_and_respawns_while_nobody_reads_its_stdout(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    reader, writer = socket.socketpair()
    writer.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1)
    words = [*COMMAND, "run", "-n", "2", "--respawn", "script.py"]
    with subprocess.Popen(words, stdout=writer, cwd=tmp_path) as launcher, reader, writer:
        until(lambda: not select.select([], [writer], [], 0)[1])
        (tmp_path / "stalled").touch()
        until((tmp_path / "replaced").exists)
        writer.close()
        reader.settimeout(PATIENCE)
        with reader.makefile() as lines:
            assert list(lines) == [f"[w0] {'x' * 999}\n"] * 50
    assert launcher.returncode == 0


def test_a_reader_that_begins_after_the_job_has_ended_gets_every_line(tmp_path):
    (tmp_path / "script.py").write_text("for _ in range(50): print('x' * 999)\nraise SystemExit(3)")
    reader, writer = socket.socketpair()
    writer.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1)
    words = [*COMMAND, "run", "-n", "1", "script.py"]
    options = {"stdout": writer, "stderr": subprocess.PIPE, "cwd": tmp_path, "text": True}
    with subprocess.Popen(words, **options) as launcher, reader, writer:
        assert "exited with code 3" in launcher.stderr.readline()
        with pytest.raises(subprocess.TimeoutExpired):
            launcher.wait(1)
        writer.close()
        with reader.makefile() as lines:
            assert len(list(lines)) == 50
    assert launcher.returncode == 3
