"""A stand-in for `lotus-miner`, and the `proofd lotus-worker` that joins it."""

import base64
import itertools
import json
import threading
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from calls import Call, Json
from hosts.host import Answer, Host, Task
from rig.assembly import Rig
from rig.process import Process, reserve_port
from rig.sick_disk import SickDisk
from rules import Breach, Rule
from samples import Kind, spoiled
from waiting import ANSWER_SECONDS, NOTICE_SECONDS, until

TOKEN = "header.admin.signature"
# The chain's number for StackedDrg2KiBV1_1.
SEAL_PROOF = 5
TASK_TYPES = {
    Kind.POREP: "seal/v0/commit/2",
    Kind.SNAP: "seal/v0/provereplicaupdate/2",
    Kind.WINDOW: "post/v0/windowproof",
    Kind.WINNING: "post/v0/winningproof",
}
# A CID's version, codec, hash and length, for a commitment of a replica and of data.
SEALED, UNSEALED = bytes.fromhex("0182e20381e80220"), bytes.fromhex("0181e203922020")


def cid(prefix: bytes, commitment: str) -> Json:
    text = base64.b32encode(prefix + bytes.fromhex(commitment)).decode()
    return {"/": "b" + text.lower().rstrip("=")}


class Miner(Host):
    """What the miner does for any session of the worker."""

    # Of the session for the case's kind.
    path = ""

    def __init__(self, rig: Rig) -> None:
        super().__init__(rig)
        self.process = rig.add(Process(rig.folder / "lotus-worker", rig.cleanup))
        self.disk = SickDisk(rig.supplies.library, self.process.folder / "sick-disk")
        self.data, self.port = self.process.folder / "data", reserve_port(rig.cleanup)
        self.data.mkdir()
        self.session = str(uuid.uuid4())
        # The worker's session, once its present process has joined.
        self.worker_session: str | None = None
        self.miner_port = self.serve()

    def flags(self) -> list[str]:
        return []

    def serve(self) -> int:
        miner = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self) -> None:
                call = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                status, body = miner.respond(self.path, self.headers["Authorization"], call)
                self.send_response(status)
                self.send_header("Content-Length", str(len(body)))
                self.end_headers()
                self.wfile.write(body)

            def log_message(self, *_: object) -> None:
                pass

        class Server(ThreadingHTTPServer):
            def handle_error(self, *_: object) -> None:
                """The sweep kills workers amid their calls."""

        server = self.rig.cleanup.enter_context(Server(("127.0.0.1", 0), Handler))
        threading.Thread(target=server.serve_forever, daemon=True).start()
        self.rig.cleanup.callback(server.shutdown)
        return server.server_port

    def respond(self, path: str, authorization: str, body: Json) -> tuple[int, bytes]:
        outcome = self.answer(body["method"].removeprefix("Filecoin."), body["params"])
        return 200, json.dumps({"jsonrpc": "2.0", "id": body["id"]} | outcome).encode()

    def answer(self, method: str, params: list[Any]) -> Json:
        """The miner's result or error for a call of the worker."""
        if method == "WorkerConnect":
            return self.connect()
        results = {
            "Session": self.session,
            "AuthVerify": ["admin"] if params == [TOKEN] else [],
            "ActorAddress": "t01000",
            "ActorSectorSize": 2048,
            "SealingSchedDiag": {},
        }
        if method not in results:
            return {"error": {"code": -32601, "message": f"method '{method}' not found"}}
        return {"result": results[method]}

    def connect(self) -> Json:
        for method in ("Version", "Info", "Session"):
            if "result" not in (reply := self.call(method)):
                return {"error": {"code": 1, "message": f"{method} has failed: {reply}"}}
        self.worker_session = reply["result"]
        return {"result": None}

    def call(self, method: str, *params: object, seconds: float = ANSWER_SECONDS) -> Json:
        body = {"jsonrpc": "2.0", "id": 1, "method": f"Filecoin.{method}", "params": params}
        request, headers = f"POST {self.path}/rpc/v0", {"Authorization": f"Bearer {TOKEN}"}
        reply = Call(self.port, request, json.dumps(body).encode(), headers, seconds).finish()
        return reply.json or {"failure": str(reply)}

    def start(self) -> None:
        self.worker_session = None
        flags = [f"--listen=127.0.0.1:{self.port}", f"--url={self.rig.service.url}"]
        command = [
            str(self.rig.supplies.program),
            "lotus-worker",
            *flags,
            *self.flags(),
            f"--data-dir={self.data}",
        ]
        miner = {"MINER_API_INFO": f"{TOKEN}:/ip4/127.0.0.1/tcp/{self.miner_port}/http"}
        self.process.spawn(command, self.disk.environment | miner)
        until(
            lambda: "result" in self.call("Info") or not self.process.is_running(), NOTICE_SECONDS
        )
        if "result" not in self.call("Info"):
            code = self.process.exit_code()
            raise Breach(Rule.LIVES, f"lotus-worker does not start: exit code {code}")
        self.process.must_answer = True

    def offers_kind(self) -> bool:
        return TASK_TYPES[self.kind] in self.call("TaskTypes").get("result", {})

    def asks_for_tasks(self) -> bool:
        """The miner's heartbeat, and then its question of what the worker takes."""
        is_well = "result" in self.call("Session")
        return self.worker_session is not None and is_well and self.offers_kind()


class LotusSealing(Miner):
    def __init__(self, rig: Rig) -> None:
        super().__init__(rig)
        self.numbers = itertools.count(1)
        # By their ids: the calls that the worker has taken, and the tasks.
        self.calls: dict[str, Json] = {}
        self.tasks: dict[str, Task] = {}

    def answer(self, method: str, params: list[Any]) -> Json:
        if method.startswith("Return"):
            call, proof, error = params
            answer = Answer(base64.b64decode(proof or ""), error and error["Message"])
            self.task(call["ID"]).answer = answer
            return {"result": None}
        if method != "WorkerJobs":
            return super().answer(method, params)
        awaited = [
            {"ID": call, "Task": TASK_TYPES[self.kind], "RunWait": 0}
            for call in list(self.calls.values())
            if not self.task(call["ID"]).answer
        ]
        return {"result": {self.worker_session: awaited} if self.worker_session else {}}

    def task(self, call_id: str) -> Task:
        """A result may come before the answer to its call."""
        return self.tasks.setdefault(call_id, Task(call_id))

    def send(self, is_bad: bool = False) -> Task:
        request = spoiled(self.request) if is_bad else self.request
        sector = {"Miner": int(request["miner_id"]), "Number": int(request["sector_number"])}
        if self.kind is Kind.POREP:
            method, params = "SealCommit2", [request["vanilla_proof"]]
        else:
            # A SnapDeals proof holds for any sector's number, so each task can be a new job.
            sector["Number"] = next(self.numbers)
            method = "ProveReplicaUpdate2"
            params = [cid(SEALED, request["comm_r_old"]), cid(SEALED, request["comm_r_new"])]
            params += [cid(UNSEALED, request["comm_d_new"]), request["vanilla_proofs"]]
        reply = self.call(method, {"ID": sector, "ProofType": SEAL_PROOF}, *params)
        if "result" not in reply:
            raise Breach(Rule.HOSTS, f"the worker does not take a call: {reply}")
        self.calls[reply["result"]["ID"]] = reply["result"]
        return self.task(reply["result"]["ID"])

    def has_stored(self, task: Task) -> bool:
        return any(self.data.glob(f"*/*{task.mark}.json"))
