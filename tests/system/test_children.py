"""The supervisor of child processes."""

import json
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import ModuleType

import pytest

from validator.system.children import Child, ChildFailed, Ending, Program

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limits and /proc")


def script(folder, body, start="pass"):
    module = ModuleType("script")
    module.__file__ = str(folder / "script.py")
    lines = [
        "import json, os, signal, sys, time",
        f"def answer(request):\n    {body}",
        f"def start(*arguments):\n    {start}\n    return answer",
    ]
    Path(module.__file__).write_text("\n".join(lines))
    return module


def failure_of(program, seconds=60):
    with pytest.raises(ChildFailed) as caught, Child(program) as child:
        child.ask(b"", seconds=seconds)
    return caught.value


def test_threads_get_their_own_replies_whatever_the_child_prints(tmp_path):
    requests = [bytes([index]) * 100_000 for index in range(8)]
    with Child(Program(script(tmp_path, "os.write(1, b'noise'); return request[::-1]"))) as child:
        replies = ThreadPoolExecutor(4).map(lambda part: child.ask(b"!", memoryview(part), seconds=60), requests)
        assert list(replies) == [request + b"!" for request in requests]


def test_the_environment_has_no_secret_and_turns_telemetry_off(tmp_path, monkeypatch):
    monkeypatch.setenv("GITHUB_TOKEN", "made-up-secret")
    module = script(tmp_path, "return json.dumps(dict(os.environ)).encode()")
    with Child(Program(module, environment={"OURS": "1", "ORT_DISABLE_TELEMETRY": "0"}, folder=tmp_path)) as child:
        seen = json.loads(child.ask(seconds=60))
    assert "GITHUB_TOKEN" not in seen
    assert seen.items() >= {"OURS": "1", "ORT_DISABLE_TELEMETRY": "1", "HOME": str(tmp_path)}.items()


def test_a_script_that_cannot_start_says_why(tmp_path):
    failure = failure_of(Program(script(tmp_path, "pass", "raise OSError(arguments[0])"), ["no such library"]))
    assert (failure.ending, failure.last_words) == (Ending.NOT_STARTED, "no such library")


def test_a_hang_is_ended(tmp_path):
    assert failure_of(Program(script(tmp_path, "time.sleep(600)")), seconds=0.05).ending is Ending.TIMED_OUT


def test_after_a_crash_every_call_fails_alike(tmp_path):
    with Child(Program(script(tmp_path, "os.write(2, b'last words'); os._exit(3)"))) as child:
        for _ in range(2):
            with pytest.raises(ChildFailed, match="status 3: last words") as caught:
                child.ask(seconds=60)
            assert caught.value.ending is Ending.CRASHED


@linux_only
def test_a_kill_is_told_from_a_crash(tmp_path):
    assert failure_of(Program(script(tmp_path, "os.kill(os.getpid(), signal.SIGKILL)"))).ending is Ending.KILLED


@linux_only
def test_the_memory_limit(tmp_path):
    program = Program(script(tmp_path, "return bytearray(2**30)"), memory_bytes=2**28)
    assert failure_of(program).ending is Ending.OUT_OF_MEMORY


@linux_only
def test_ctrl_c_is_left_to_the_parent(tmp_path):
    with Child(Program(script(tmp_path, "os.kill(os.getpid(), signal.SIGINT); return b'alive'"))) as child:
        assert child.ask(seconds=60) == b"alive"


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@linux_only
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGKILL"])
def test_a_busy_child_does_not_outlive_its_parent(tmp_path, name):
    pid_file = tmp_path / "pid"
    module = script(tmp_path, f"os.symlink(str(os.getpid()), {str(pid_file)!r}); time.sleep(600)")
    code = (
        "import signal, types; from validator.system.children import Child, Program\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        f"with Child(Program(types.SimpleNamespace(__file__={module.__file__!r}))) as child: child.ask(seconds=600)"
    )
    with subprocess.Popen([sys.executable, "-c", code], stderr=subprocess.DEVNULL) as parent:
        wait_until(pid_file.is_symlink)
        pid = int(os.readlink(pid_file))
        assert is_running(pid)
        parent.send_signal(getattr(signal, name))
    wait_until(lambda: not is_running(pid))
