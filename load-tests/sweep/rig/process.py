"""Child processes, their logs and their ports."""

import contextlib
import os
import signal
import socket
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any


def clean_environment() -> dict[str, str]:
    """The sweep's own, without settings that would change what proofd or PostgreSQL does."""
    settings = ("PROOFD_", "FIL_PROOFS_", "OTEL_", "MINER_API_INFO", "PG")
    return {name: value for name, value in os.environ.items() if not name.startswith(settings)}


def reserve_port(cleanup: contextlib.ExitStack) -> int:
    """A port of the loopback that stays this case's, also while its server is down.

    Linux lets a server bind it beside a socket that does not listen, if both have SO_REUSEADDR.
    """
    holder = cleanup.enter_context(socket.socket())
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    return int(holder.getsockname()[1])


def children_of(pid: int) -> list[int]:
    children = []
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError, IndexError):
            if int(stat.read_bytes().rpartition(b")")[2].split()[1]) == pid:
                children.append(int(stat.parent.name))
    return children


class Process:
    """A program that may be started several times, with one log for all its runs."""

    def __init__(self, folder: Path, cleanup: contextlib.ExitStack) -> None:
        self.folder, self.name = folder, folder.name
        self.log = folder.with_suffix(".log")
        folder.mkdir(exist_ok=True)
        self.log.touch()
        self.starts = 0
        # False while the sweep has it killed, frozen or stopping.
        self.must_answer = False
        self.child: subprocess.Popen[bytes] | None = None
        cleanup.callback(self.kill)

    def spawn(
        self, command: Sequence[str | Path], environment: dict[str, str], **options: Any
    ) -> subprocess.Popen[bytes]:
        with self.log.open("ab") as log:
            options.setdefault("stdin", subprocess.DEVNULL)
            options.setdefault("stdout", log)
            child: subprocess.Popen[bytes] = subprocess.Popen(
                command,
                cwd=self.folder,
                env={**clean_environment(), **environment},
                stderr=log,
                start_new_session=True,
                text=False,
                **options,
            )
        self.child, self.starts = child, self.starts + 1
        return child

    def exit_code(self) -> int | None:
        return self.child.poll() if self.child else None

    def is_running(self) -> bool:
        return self.child is not None and self.child.poll() is None

    def send(self, number: signal.Signals) -> None:
        if self.child:
            self.child.send_signal(number)

    def send_to_children(self, number: signal.Signals) -> None:
        for pid in children_of(self.child.pid) if self.child and self.is_running() else []:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)

    def freeze(self) -> None:
        self.must_answer = False
        self.send(signal.SIGSTOP)
        self.send_to_children(signal.SIGSTOP)

    def thaw(self) -> None:
        self.send_to_children(signal.SIGCONT)
        self.send(signal.SIGCONT)
        self.must_answer = True

    def terminate(self) -> None:
        self.must_answer = False
        self.send(signal.SIGTERM)

    def kill(self) -> None:
        """Kills it and its children. Those of a service that has exited have ended with it."""
        self.must_answer = False
        if self.child and self.is_running():
            os.killpg(self.child.pid, signal.SIGKILL)
            self.child.wait()
        self.child = None

    def log_lines(self) -> list[str]:
        return self.log.read_text(errors="replace").splitlines()

    def has_logged(self, *words: str) -> bool:
        """Whether one line of the log has all these words."""
        return any(all(word in line for word in words) for line in self.log_lines())
