"""The processes of one case, and their folders."""

import contextlib
from pathlib import Path
from typing import TypeVar

from cases import Case, Dependency, Deployment, Manner, Moment
from rig.link import Link
from rig.postgres import Postgres, url_at
from rig.process import Process
from rig.service import Service
from rig.supplies import Supplies

# The folder of --prover-faults, within the service's.
PROVER_FAULTS = "prover-faults"

P = TypeVar("P", bound=Process)


def flags_for(case: Case) -> list[str]:
    """The flags that the sick service needs for this case."""
    flags = []
    if case.moment in (Moment.RUNS, Moment.DRAINS, Moment.STOPS):
        flags.append(f"--preload={case.kind.value}:2KiB")
    if case.deployment is Deployment.PAIR:
        flags.append("--devices=0,1")
    if case.dependency is Dependency.PROVER:
        flags.append(f"--prover-faults={PROVER_FAULTS}")
    if (case.dependency, case.manner) == (Dependency.PROVER, Manner.HANGS):
        flags.append("--task-timeout=3s")
    if (case.dependency, case.manner) == (Dependency.SERVICE, Manner.FILLS):
        flags.append("--max-queued=1")
    return flags


class Rig:
    """It starts the database. A story starts the other processes."""

    def __init__(
        self, case: Case, supplies: Supplies, folder: Path, cleanup: contextlib.ExitStack
    ) -> None:
        self.case, self.supplies, self.folder, self.cleanup = case, supplies, folder, cleanup
        self.processes: list[Process] = []
        # The service that the fault strikes, or that the host uses.
        self.service = self.add(Service(supplies, case.kinds, folder / "service", cleanup))
        self.service.flags += flags_for(case)
        # The service and the index of the sound prover, which is paused until it is called on.
        self.spare: tuple[Service, int] | None = None
        if case.deployment is Deployment.PAIR:
            self.spare = self.service, 1
        if case.deployment is Deployment.FLEET:
            self.make_fleet()

    def add(self, process: P) -> P:
        self.processes.append(process)
        return process

    def make_fleet(self) -> None:
        supplies, folder, cleanup = self.supplies, self.folder, self.cleanup
        self.database = self.add(Postgres(supplies.empty_cluster, folder / "database", cleanup))
        self.database.start()
        port = self.database.port
        sound = self.add(Service(supplies, self.case.kinds, folder / "sound-replica", cleanup))
        sound.flags += [f"--database-url={url_at(port)}", "--lease=6s"]
        self.spare = sound, 0
        if self.case.dependency is Dependency.LINK:
            self.link = Link(port, cleanup)
            port = self.link.port
        self.service.flags += [f"--database-url={url_at(port)}", "--lease=6s"]

    def services(self) -> list[Service]:
        """The sick one is first."""
        return [process for process in self.processes if isinstance(process, Service)]

    def pause_spare(self) -> None:
        if self.spare:
            self.spare[0].pause_prover(self.spare[1])

    def start_services(self) -> None:
        for service in self.services():
            service.start()
        self.pause_spare()
