"""A stand-in for `lotus-miner` that asks for PoSts, with its index and its storage."""

import base64
import json
import threading
from typing import Any

from calls import Json
from cases import Dependency, Manner
from hosts.host import Answer, SectorHost, Task
from hosts.lotus import SEAL_PROOF, SEALED, TOKEN, Miner, cid
from hosts.sectors import challenge_of
from rig.assembly import Rig
from rig.faults import Outage
from samples import Kind, vanilla_proofs
from waiting import PROOF_SECONDS

# The session's path, the method, and the chain's number for the 2 KiB type.
CALLS = {
    Kind.WINDOW: ("/windowpost", "GenerateWindowPoSt", 10),
    Kind.WINNING: ("/winningpost", "GenerateWinningPoSt", 0),
}
# What storage answers for the exposed sector.
SICK_ANSWERS = {
    Manner.FAILS: (500, b"Input/output error (os error 5)"),
    Manner.VANISHES: (500, b"path not found"),
    Manner.LACKS_DESCRIPTORS: (500, b"Too many open files (os error 24)"),
    Manner.REFUSES: (401, b""),
    Manner.RESTARTS: (502, b""),
}
# Each task is for a miner of its own, so that it is a new job and has its own lines in the log.
FIRST_MINER, SAFE_MINER = 1001, 9000


def answer_of(reply: Json) -> Answer:
    if "result" not in reply:
        return Answer(error=json.dumps(reply))
    result = reply["result"]
    if isinstance(result, list):
        return Answer(base64.b64decode(result[0]["ProofBytes"]))
    skipped = [sector["Number"] for sector in result["Skipped"] or []]
    return Answer(base64.b64decode(result["PoStProofs"]["ProofBytes"] or ""), None, skipped)


class LotusPosts(Miner, SectorHost):
    def __init__(self, rig: Rig) -> None:
        super().__init__(rig)
        self.path, self.method, self.proof_type = CALLS[self.kind]
        self.proofs, self.sectors = {}, []
        for proof in vanilla_proofs(self.request):
            number, comm_r, leaves = challenge_of(proof)
            self.proofs[number] = proof
            sector = {"SealProof": SEAL_PROOF, "SectorNumber": number, "Challenge": leaves}
            self.sectors.append(sector | {"SealedCID": cid(SEALED, comm_r.hex()), "Update": False})
        self.exposed_sector, self.miners = max(self.proofs), iter(range(FIRST_MINER, SAFE_MINER))
        self.is_well, self.has_struck = threading.Event(), threading.Event()
        self.is_well.set()
        rig.cleanup.callback(self.is_well.set)

    def flags(self) -> list[str]:
        # A fault lasts until the sweep has seen its effects, which may outlast an epoch.
        is_lasting = (self.rig.case.dependency, self.rig.case.manner) == (
            Dependency.STORAGE,
            Manner.HANGS,
        )
        timeouts = ["--retry-timeout=40m", f"--read-timeout={'15s' if is_lasting else '40m'}"]
        return [f"--{self.path.lstrip('/')}", "--sealing=false", *timeouts]

    def strike_storage(self) -> Outage:
        """Makes the case's dependency sick: the storage, or the index."""
        self.is_well.clear()
        return Outage(self.is_well.set, self.has_struck.is_set)

    def is_sick(self, dependency: Dependency) -> bool:
        """If it hangs, this returns once it is mended."""
        if self.is_well.is_set() or self.rig.case.dependency is not dependency:
            return False
        self.has_struck.set()
        return self.rig.case.manner not in (Manner.HANGS, Manner.STALLS) or not self.is_well.wait()

    def respond(self, path: str, authorization: str, body: Json) -> tuple[int, bytes]:
        if path != "/remote/vanilla/single":
            return super().respond(path, authorization, body)
        if authorization != f"Bearer {TOKEN}":
            return 401, b""
        number = body["Sector"]["SectorNumber"]
        is_exposed = number == self.exposed_sector and body["Miner"] != SAFE_MINER
        if is_exposed and self.is_sick(Dependency.STORAGE):
            return SICK_ANSWERS[self.rig.case.manner]
        return 200, self.proofs[number]

    def answer(self, method: str, params: list[Any]) -> Json:
        if method != "StorageFindSector":
            return super().answer(method, params)
        if self.is_sick(Dependency.INDEX):
            return {"error": {"code": 1, "message": "the index is down"}}
        return {"result": [{"ID": "1", "BaseURLs": [f"http://127.0.0.1:{self.miner_port}/remote"]}]}

    def send(self, is_bad: bool = False) -> Task:
        return self.ask(next(self.miners), [] if is_bad else self.sectors)

    def send_safe_post(self) -> Task:
        return self.ask(SAFE_MINER, self.sectors)

    def ask(self, miner: int, sectors: list[Json]) -> Task:
        task, partition = Task(f" miner={miner}"), [0] * (self.kind is Kind.WINDOW)
        randomness = base64.b64encode(bytes.fromhex(self.request["randomness"])).decode()
        params = self.proof_type, miner, sectors, *partition, randomness

        def await_answer() -> None:
            task.answer = answer_of(self.call(self.method, *params, seconds=4 * PROOF_SECONDS))

        threading.Thread(target=await_answer, daemon=True).start()
        return task

    def has_met_trouble(self, task: Task) -> bool:
        waits_to_read = self.process.has_logged(task.mark, "waiting to read sectors")
        return waits_to_read or super().has_met_trouble(task)
