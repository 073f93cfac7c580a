"""One `proofd serve`, with its own folders."""

import contextlib
import json
import shutil
import signal
from collections.abc import Iterable
from pathlib import Path

from calls import Call, Json, Reply
from rig.process import Process, reserve_port
from rig.sick_disk import SickDisk
from rig.supplies import Supplies
from rules import Breach, Rule
from samples import Kind
from waiting import NOTICE_SECONDS, until

DRAIN_SECONDS = 40


class Service(Process):
    def __init__(
        self, supplies: Supplies, kinds: Iterable[Kind], folder: Path, cleanup: contextlib.ExitStack
    ) -> None:
        super().__init__(folder, cleanup)
        self.supplies, self.port = supplies, reserve_port(cleanup)
        self.url = f"http://127.0.0.1:{self.port}"
        self.disk = SickDisk(supplies.library, folder / "sick-disk")
        self.data, self.keys = folder / "data", folder / "keys"
        shutil.copytree(supplies.matrices, self.data / "matrices")
        self.keys.mkdir()
        for kind in kinds:
            self.key(kind).symlink_to(supplies.keys[kind])
        self.flags = ["--dev-params"]

    def key(self, kind: Kind) -> Path:
        return self.keys / self.supplies.keys[kind].name

    def launch(self) -> None:
        flags = [f"--listen=127.0.0.1:{self.port}", "--backend=cpu", "--memory-limit=6GiB"]
        flags += [f"--data-dir={self.data}", f"--params-dir={self.keys}"]
        flags += [f"--drain-timeout={DRAIN_SECONDS}s", *self.flags]
        answers = {"PROOFD_TEST_ANSWERS": str(self.supplies.answers)}
        self.spawn([self.supplies.program, "serve", *flags], self.disk.environment | answers)

    def start(self) -> None:
        self.launch()
        answers_or_exits = until(lambda: self.is_healthy() or not self.is_running(), NOTICE_SECONDS)
        if not answers_or_exits or not self.is_running():
            raise Breach(Rule.LIVES, f"{self.name} does not start: exit code {self.exit_code()}")
        self.must_answer = True

    def call(self, request: str) -> Reply:
        return Call(self.port, request).finish()

    def begin_post(self, request: Json, idempotency_key: str) -> Call:
        headers = {"Idempotency-Key": idempotency_key}
        return Call(self.port, "POST /proofs", json.dumps(request).encode(), headers)

    def is_healthy(self) -> bool:
        return self.call("GET /healthz").status == 200

    def readiness(self, purpose: Kind | str | None = None) -> int:
        """The status of `/readyz`."""
        if isinstance(purpose, Kind):
            purpose = f"{purpose.value}&sector_size=2KiB"
        return self.call(f"GET /readyz?for={purpose}" if purpose else "GET /readyz").status

    def status(self) -> Json:
        return self.call("GET /status").json

    def jobs(self) -> list[Json]:
        jobs: list[Json] = self.call("GET /proofs").json.get("jobs", [])
        return jobs

    def metric(self, name: str, **labels: str) -> float | None:
        """The sum of the series that have these labels, or `None` if there is none."""
        wanted = [f'{label}="{value}"' for label, value in labels.items()]
        values = [
            float(line.split()[-1])
            for line in self.call("GET /metrics").text.splitlines()
            if line.replace("{", " ").split()[0] == name and all(pair in line for pair in wanted)
        ]
        return sum(values) if values else None

    def prover(self, index: int = 0) -> Json:
        provers = self.status().get("provers")
        return provers[index] if provers else {}

    def loaded_kinds(self) -> frozenset[Kind]:
        resident = self.prover().get("resident_keys", [])
        return frozenset(kind for kind in Kind if kind.key_name in resident)

    def pause_prover(self, index: int = 0) -> None:
        """Its worker ends, with the keys that it has loaded."""
        self.call(f"PUT /provers/{index}/pause")
        if not until(lambda: self.prover(index).get("state") == "paused", NOTICE_SECONDS):
            raise Breach(Rule.STAGING, f"prover {index} of {self.name} does not pause")

    def resume_prover(self, index: int = 0) -> None:
        self.call(f"DELETE /provers/{index}/pause")

    def freeze_workers(self) -> None:
        """A job that starts from now on stays running."""
        self.send_to_children(signal.SIGSTOP)

    def thaw_workers(self) -> None:
        self.send_to_children(signal.SIGCONT)
