"""A stand-in for damocles, and the `proofd processor` that it runs."""

import base64
import contextlib
import itertools
import json
import subprocess
import threading
from typing import IO

from calls import Json
from cases import Dependency, Manner
from hosts.host import Answer, SectorHost, Task
from hosts.protobuf import varint
from hosts.sectors import write_sector
from rig.assembly import Rig
from rig.faults import Outage, strike_read_disk
from rig.process import Process
from rig.sick_disk import SickDisk
from rules import Breach, Rule
from samples import Kind, spoiled, vanilla_proofs
from waiting import NOTICE_SECONDS, until

STAGES = {
    Kind.POREP: "c2",
    Kind.SNAP: "snap_prove",
    Kind.WINDOW: "window_post",
    Kind.WINNING: "winning_post",
}
# The sector on the storage that a fault may strike, and one on other storage.
EXPOSED_SECTOR, SAFE_SECTOR = 2, 1


def answer_of(line: Json) -> Answer:
    output = line["output"]
    if line["err_msg"] is not None:
        return Answer(error=line["err_msg"])
    if isinstance(output, list):
        return Answer(bytes(output))
    if "proof" in output:
        return Answer(bytes(output["proof"]))
    proof = b"".join(map(base64.b64decode, output["proofs"]))
    return Answer(proof, faulty_sectors=output.get("faults", []))


class Damocles(SectorHost):
    exposed_sector = EXPOSED_SECTOR

    def __init__(self, rig: Rig) -> None:
        super().__init__(rig)
        self.process = rig.add(Process(rig.folder / "processor", rig.cleanup))
        self.disk = SickDisk(rig.supplies.library, self.process.folder / "sick-disk")
        self.storage, sample = rig.folder / "storage", rig.supplies.requests[Kind.WINNING]
        self.sectors = {
            SAFE_SECTOR: write_sector(sample, rig.folder / "other-storage"),
            EXPOSED_SECTOR: write_sector(sample, self.storage),
        }
        self.ids, self.is_ready = itertools.count(1), threading.Event()
        self.tasks: dict[int, Task] = {}

    def start(self) -> None:
        case, flags = self.rig.case, [f"--url={self.rig.service.url}"]
        if self.kind is Kind.WINNING:
            # A fault lasts until the sweep has seen its effects, which may outlast an epoch.
            flags.append("--retry-timeout=40m")
        if (case.dependency, case.manner) == (Dependency.STORAGE, Manner.HANGS):
            flags.append("--read-timeout=15s")
        child = self.process.spawn(
            [self.rig.supplies.program, "processor", STAGES[self.kind], *flags],
            self.disk.environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert child.stdin and child.stdout
        self.input = child.stdin
        self.rig.cleanup.callback(self.close_input)
        threading.Thread(target=self.read_answers, args=[child.stdout], daemon=True).start()
        until(lambda: self.is_ready.is_set() or not self.process.is_running(), NOTICE_SECONDS)
        if not self.is_ready.is_set():
            code = self.process.exit_code()
            raise Breach(Rule.LIVES, f"the processor does not start: exit code {code}")
        self.process.must_answer = True

    def read_answers(self, output: IO[bytes]) -> None:
        with output:
            if output.readline() == f"{STAGES[self.kind]} processor ready\n".encode():
                self.is_ready.set()
            for line in map(json.loads, output):
                self.tasks[line["id"]].answer = answer_of(line)

    def close_input(self) -> None:
        self.process.must_answer = False
        with contextlib.suppress(BrokenPipeError):
            self.input.close()

    def post(self, seed: int, sectors: list[int]) -> Json:
        replicas = [self.sectors[number] | {"sector_id": number} for number in sectors]
        proof_type = self.request["registered_proof"]
        return {
            "miner_id": 1000,
            "proof_type": proof_type,
            "seed": [seed] * 32,
            "replicas": replicas,
        }

    def sealing(self, request: Json) -> Json:
        if self.kind is Kind.SNAP:
            names = "comm_r_old", "comm_r_new", "comm_d_new"
            return {name: list(bytes.fromhex(request[name])) for name in names} | {
                "registered_proof": request["registered_proof"],
                "vannilla_proofs": list(map(list, vanilla_proofs(request))),
            }
        # The prover's id is the miner's as a varint, padded with zeros.
        miner = int(request["miner_id"])
        return {
            "c1out": json.loads(base64.b64decode(request["vanilla_proof"])),
            "prover_id": list(varint(miner).ljust(32, b"\0")),
            "sector_id": int(request["sector_number"]),
            "miner_id": miner,
        }

    def send(self, is_bad: bool = False) -> Task:
        if not self.kind.is_post:
            return self.write(self.sealing(spoiled(self.request) if is_bad else self.request))
        sectors = [EXPOSED_SECTOR] + [SAFE_SECTOR] * (self.kind is Kind.WINDOW)
        # Each task has a seed of its own, so that it is a new job.
        return self.write(self.post(len(self.tasks), [] if is_bad else sectors))

    def strike_storage(self) -> Outage:
        return strike_read_disk(self.disk, self.rig.case.manner, self.storage)

    def send_safe_post(self) -> Task:
        return self.write(self.post(0, [SAFE_SECTOR]))

    def write(self, body: Json) -> Task:
        number = next(self.ids)
        task = self.tasks[number] = Task(f" id={number}}}")
        try:
            self.input.write(json.dumps({"id": number, "task": body}).encode() + b"\n")
            self.input.flush()
        except BrokenPipeError as error:
            raise Breach(Rule.LIVES, "the processor has closed its input") from error
        return task
