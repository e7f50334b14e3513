"""Runs the programs that do the measuring."""

import os
import shlex
import subprocess
from collections.abc import Mapping, Sequence

SKIP_STATUS = 77


class Failure(Exception):
    """A measurement that couldn't be made. The message says why."""


class Skipped(Failure):
    """The command lacks something that it needs, and said so with automake's status for that."""


def output_of(
    command: Sequence[object], environment: Mapping[str, str] | None = None, timeout: float = 900
) -> str:
    """Runs a command with `environment` added to ours. Returns its standard output."""
    return outputs_of(command, environment, timeout)[0]


def outputs_of(
    command: Sequence[object], environment: Mapping[str, str] | None = None, timeout: float = 900
) -> tuple[str, str]:
    """The same, with standard error too."""
    words = [str(word) for word in command]
    try:
        process = subprocess.Popen(
            words,
            env={**os.environ, **(environment or {})},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            errors="replace",
        )
    except OSError as error:
        raise Failure(f"can't run {words[0]}: {error.strerror}") from error
    try:
        output, errors = process.communicate(timeout=timeout)
    except subprocess.TimeoutExpired as error:
        raise Failure(f"{shlex.join(words)} took more than {timeout:g} s") from error
    finally:
        end(process)
    if process.returncode == SKIP_STATUS:
        raise Skipped(errors.strip())
    if process.returncode != 0:
        raise Failure(f"{shlex.join(words)} ended with status {process.returncode}:\n{errors}")
    return output, errors


def end(process: "subprocess.Popen[str]") -> None:
    """Ends it, unless it has ended."""
    process.terminate()  # First politely, so that mpirun ends its ranks.
    try:
        process.wait(timeout=5)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()
