"""Runs one case in a folder of its own, and cleans up after it."""

import contextlib
import shutil
import tempfile
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import stories.host
import stories.restart
import stories.service
from cases import Case, Dependency, Manner, Moment
from oracle.checks import Oracle
from oracle.ledger import UNENDED
from rig.assembly import Rig
from rig.process import Process
from rig.service import Service
from rig.supplies import Supplies
from rules import Breach, Rule
from samples import Kind
from waiting import INTERRUPTED, Interrupted, until

TAIL_LINES = 25
# Proving one 2 KiB PoRep afresh, on a loaded machine.
WARM_UP_SECONDS = 1800


@dataclass
class Outcome:
    case: Case
    seconds: float
    breaches: list[Breach]
    logs: str


def tail(process: Process) -> str:
    lines = [f"    {line:.400}" for line in process.log_lines()[-TAIL_LINES:]]
    return "\n".join([f"  The log of {process.name} ends:", *lines])


def story_of(case: Case) -> Callable[[Oracle], None]:
    has_no_device = (case.dependency, case.manner) == (Dependency.PROVER, Manner.VANISHES)
    starts_without_device = has_no_device and case.moment is Moment.START and not case.has_host
    if starts_without_device or case.manner is Manner.VANISHES_FOR_GOOD:
        return stories.restart.lose_the_device
    if case.manner in (Manner.IS_REPLACED, Manner.IS_DISOWNED):
        return stories.restart.change_keys
    return stories.host.run if case.has_host else stories.service.run


def run_case(case: Case, supplies: Supplies, kept_logs: Path | None) -> Outcome:
    if INTERRUPTED.is_set():
        raise Interrupted
    start, breaches, processes = time.monotonic(), [], []
    with contextlib.ExitStack() as cleanup:
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(dir=supplies.folder)))
        # PostgreSQL may run as another user.
        folder.chmod(0o755)
        try:
            oracle = Oracle(Rig(case, supplies, folder, cleanup))
            breaches, processes = oracle.breaches, oracle.rig.processes
            story_of(case)(oracle)
        except Breach as breach:
            breaches.append(breach)
        except (OSError, LookupError, TypeError, ValueError):
            breaches.append(Breach(Rule.STAGING, traceback.format_exc()))
        logs = "\n".join(map(tail, processes)) if breaches else ""
        if kept_logs:
            (kept_logs / case.name).mkdir(parents=True, exist_ok=True)
            for process in processes:
                shutil.copy(process.log, kept_logs / case.name)
    return Outcome(case, time.monotonic() - start, breaches, logs)


def warm_up(supplies: Supplies, kind: Kind) -> None:
    """Proves a sample on a sound service, so that the cases find its answers and matrices.

    An answer is remembered with its key's layout, which another loaded key could change.
    """
    with contextlib.ExitStack() as cleanup:
        service = Service(supplies, [kind], supplies.folder / f"warm-up-{kind.value}", cleanup)
        try:
            service.start()
            job = service.begin_post(supplies.requests[kind], "warm-up").finish().json
            read = f"GET /proofs/{job.get('id')}"
            until(lambda: service.call(read).json.get("status") not in UNENDED, WARM_UP_SECONDS)
            if (reply := service.call(read)).json.get("status") != "succeeded":
                raise Breach(Rule.STAGING, f"a {kind.value} with no fault gets {reply}")
        except Breach as breach:
            raise SystemExit(f"{breach}\n{tail(service)}") from breach
        shutil.copytree(service.data / "matrices", supplies.matrices, dirs_exist_ok=True)
