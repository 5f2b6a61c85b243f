"""llama.cpp's programs, run on a GGUF file. Every method raises RunFailure."""

from __future__ import annotations

import json
import os
import re
import secrets
import shutil
import socket
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException
from pathlib import Path

from validator.runners.failures import Cause, RunFailure
from validator.runners.logits import Logits, Tokens
from validator.runners.worker import Limits
from validator.system.children import exit_status, native_program, tells_of_failed_allocation
from validator.system.cores import usable_cores

LOOPBACK = "127.0.0.1"
POLL_SECONDS = 0.02
LOG_TAIL_BYTES = 4096
# A program that refuses a file exits with this status, and often before its logging thread has written the reason.
REFUSAL = 1
ATTEMPTS_TO_HEAR_WHY = 20
# On an assertion, ggml would start a debugger. Threads that spin take a small runner's cores from each other.
_ENVIRONMENT = {"GGML_NO_BACKTRACE": "1", "OMP_WAIT_POLICY": "PASSIVE"}
_QUIET = ("--log-verbosity", "1", "--log-colors", "off")
# The weights stay mapped as they are stored. A GPU would give other figures on another machine.
_ON_THE_CPU = ("--device", "none", "--no-repack", "--fit", "off", "--poll", "0")
# A cache in float16 would add an error of its own, which is large in some models.
_EXACT_ATTENTION = ("--flash-attn", "off", "--cache-type-k", "f32", "--cache-type-v", "f32")
# What a llama.cpp says that is older than the file, or than these flags.
_TOO_OLD = re.compile(
    "unknown (?:model architecture|pre-tokenizer|tokenizer)|invalid ggml type|error: invalid argument"
)
_DOES_NOT_LOAD = re.compile("(?:failed|unable) to (?:load model|create context)|error loading model|could not load")
_TELLING_LINE = re.compile("error|failed|GGML_ASSERT|what\\(\\)", re.IGNORECASE)
# The time and level of a log line, the function that wrote it, and the place of a source file on the build machine.
_NOISE = re.compile(r"^(?:[\d.]+ [A-Z] )?(?:srv +)?(?:\w+_\w+: )?(?:/\S+/)?")


class LlamaCpp:
    def __init__(self, programs: Path | None, folder: Path, limits: Limits) -> None:
        """Find the programs in their folder or on PATH, and see that they start."""
        self._programs = programs
        self._folder = folder
        self._limits = limits
        self._locate("llama-tokenize")
        try:
            self._run("llama-results", "--version")
        except RunFailure as failure:
            raise RunFailure(Cause.UNAVAILABLE, str(failure)) from None
        stated = re.search(r"version: (\d+ \(\w+\))", self._log())
        self.version = stated[1] if stated else "unknown"

    def tokenize(self, model: Path, text: str, *, parse_special: bool = True) -> Tokens:
        flags = ["--ids", "--no-escape", *([] if parse_special else ["--no-parse-special"])]
        self._run("llama-tokenize", "--model", model, "--file", self._as_file(text), *flags)
        with suppress(ValueError, TypeError):
            return tuple(map(int, json.loads((self._folder / "stdout").read_bytes())))
        raise RunFailure(Cause.UNAVAILABLE, "llama-tokenize printed no token ids")

    def predict(self, model: Path, text: str, tokens: Tokens, results: Path) -> Logits:
        """Write the logits for a text to `results`. It has these tokens, if special ones are not parsed."""
        length = str(len(tokens))
        in_one_batch = ("--ctx-size", length, "--batch-size", length, "--ubatch-size", length)
        files = ("--model", model, "--file", self._as_file(text), "--no-escape", "--output", results)
        threads = ("--threads", str(usable_cores()))
        self._run("llama-results", *files, *in_one_batch, *threads, *_ON_THE_CPU, *_EXACT_ATTENTION, *_QUIET)
        return _read_results(results, tokens)

    def widen(self, model: Path, widened: Path) -> None:
        """Write a copy whose weights are decoded to float32, so that no integer kernel is used on it."""
        self._run("llama-quantize", "--allow-requantize", model, widened, "F32", str(usable_cores()))

    def render(self, model: Path, messages: Sequence[Mapping[str, str]]) -> str:
        """Ask llama-server for the prompt that it makes of a conversation."""
        with socket.create_server((LOOPBACK, 0)) as reserved:
            port = reserved.getsockname()[1]
        key = secrets.token_hex()
        flags = ("--host", LOOPBACK, "--port", str(port), "--jinja", "--no-warmup", "--ctx-size", "256", "-np", "1")
        deadline = time.monotonic() + self._limits.seconds
        request = json.dumps({"messages": list(messages)})
        arguments = ("--model", model, *flags, *_ON_THE_CPU, *_QUIET)
        with self._started("llama-server", *arguments, LLAMA_API_KEY=key) as server:
            while (prompt := _apply_template(port, key, request, deadline)) is None:
                if server.poll() is not None:
                    raise self._failure("llama-server", server.returncode, [model])
                if time.monotonic() > deadline:
                    raise self._limits.out_of_time()
                time.sleep(POLL_SECONDS)
        return prompt

    def _locate(self, name: str) -> str:
        folders = [self._programs, self._programs / "bin"] if self._programs else _absolute_path_entries()
        found = shutil.which(name, path=os.pathsep.join(str(folder.absolute()) for folder in folders))
        if found is None:
            where = f"in {self._programs.as_posix()}" if self._programs else "on PATH: name its folder with --llama-cpp"
            raise RunFailure(Cause.UNAVAILABLE, f"llama.cpp's {name} is not {where}")
        return found

    def _as_file(self, text: str) -> Path:
        path = self._folder / "text"
        path.write_bytes(text.encode(errors="replace"))
        return path

    @contextmanager
    def _started(self, name: str, *arguments: str | Path, **variables: str) -> Iterator[subprocess.Popen[bytes]]:
        words = [str(each.absolute()) if isinstance(each, Path) else each for each in arguments]
        command = [self._locate(name), *words]
        with native_program(command, self._folder, _ENVIRONMENT | variables, self._limits.memory_bytes) as process:
            yield process

    def _run(self, name: str, *arguments: str | Path) -> None:
        for _ in range(ATTEMPTS_TO_HEAR_WHY):
            with self._started(name, *arguments) as process:
                try:
                    code = process.wait(self._limits.seconds)
                except subprocess.TimeoutExpired:
                    raise self._limits.out_of_time() from None
            if code == 0:
                return
            if code != REFUSAL or self._log().strip():
                raise self._failure(name, code, [each for each in arguments if isinstance(each, Path)])
        raise RunFailure(Cause.UNAVAILABLE, f"{name} ends with status {REFUSAL}, and does not say why")

    def _log(self) -> str:
        with (self._folder / "stderr").open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - LOG_TAIL_BYTES))
            return file.read().decode(errors="replace")

    def _failure(self, name: str, code: int, paths: Sequence[Path]) -> RunFailure:
        log = self._log()
        for path in paths:
            log = log.replace(str(path.absolute()), path.name)
        lines = log.strip().splitlines()
        telling = next(filter(_TELLING_LINE.search, lines), lines[-1] if lines else "it printed nothing")
        message = f"{name} ended with {exit_status(code)}: {_NOISE.sub('', telling)}"
        if tells_of_failed_allocation(log) or "failed to allocate" in log or exit_status(code) == "SIGKILL":
            return self._limits.out_of_memory()
        if _TOO_OLD.search(log):
            return RunFailure(Cause.UNAVAILABLE, f"this llama.cpp may be too old: {message}")
        return RunFailure(Cause.LOAD if _DOES_NOT_LOAD.search(log) else Cause.RUN, message)


def _absolute_path_entries() -> list[Path]:
    """A relative entry of PATH leads into the working directory, where a pull request could put a program."""
    return [folder for folder in map(Path, os.get_exec_path()) if folder.is_absolute()]


def _read_results(path: Path, tokens: Tokens) -> Logits:
    from gguf import GGUFReader

    with suppress(OSError, ValueError, IndexError, KeyError):
        stored = {tensor.name: tensor for tensor in GGUFReader(path).tensors}
        width, remainder = divmod(int(stored["logits"].n_elements), len(tokens))
        if width and not remainder and tuple(stored["tokens"].data.tolist()) == tokens:
            return Logits(tokens, width, path, int(stored["logits"].data_offset))
    raise RunFailure(Cause.UNAVAILABLE, "llama-results did not write the logits of the text")


def _apply_template(port: int, key: str, request: str, deadline: float) -> str | None:
    """Give the prompt, or None while the server is not ready."""
    try:
        with closing(HTTPConnection(LOOPBACK, port, max(POLL_SECONDS, deadline - time.monotonic()))) as connection:
            connection.request("POST", "/apply-template", request, {"Authorization": f"Bearer {key}"})
            response = connection.getresponse()
            body = response.read()
    except (OSError, HTTPException):
        return None
    if response.status == HTTPStatus.SERVICE_UNAVAILABLE:
        return None
    with suppress(ValueError):
        match json.loads(body):
            case {"prompt": str(prompt)}:
                return prompt
            case {"error": {"message": str(message)}}:
                raise RunFailure(Cause.RUN, f"llama-server answers: {message}")
    raise RunFailure(Cause.UNAVAILABLE, f"llama-server answers with status {response.status}, and no prompt")
