"""A stand-in for Curio, which calls the service's gRPC method `Prove` over HTTP/2."""

import itertools
import socket
import struct
import threading

from hosts import protobuf
from hosts.host import Answer, Host, Task
from rig.assembly import Rig
from rig.process import reserve_port
from samples import Kind, spoiled, vanilla_proofs

# For each kind: its `ProofKind`, and the chain's number for its type at 2 KiB.
KINDS = {Kind.SNAP: (2, 0), Kind.WINDOW: (3, 10), Kind.WINNING: (4, 0)}
HEX_FIELDS = {"randomness": 22, "comm_r_old": 30, "comm_r_new": 31, "comm_d_new": 32}
# The tags of an `Outcome`.
PROOF, ERROR_MESSAGE = 3, 4

PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
DATA, HEADERS, RST_STREAM, SETTINGS, PING = 0, 1, 3, 4, 6
END_STREAM, ACK, END_HEADERS = 1, 1, 4
FRAME_BYTES = 1 << 14
# gRPC's flag for compression, and the message's length.
PREFIX = struct.Struct(">BI")
CALL_HEADERS = {
    b":method": b"POST",
    b":scheme": b"http",
    b":authority": b"localhost",
    b":path": b"/cuzk.v1.ProvingEngine/Prove",
    b"content-type": b"application/grpc",
    b"te": b"trailers",
}


def frame(kind: int, flags: int, stream: int, payload: bytes = b"") -> bytes:
    return len(payload).to_bytes(3, "big") + struct.pack(">BBI", kind, flags, stream) + payload


def unary_call(port: int, message: bytes) -> bytes:
    """The reply, or nothing if the call fails. `message` must fit in one window, of 64 KiB."""
    # In HPACK, each header is a literal that is not indexed.
    headers = b"".join(
        bytes([0, len(name)]) + name + bytes([len(value)]) + value
        for name, value in CALL_HEADERS.items()
    )
    body, reply = PREFIX.pack(0, len(message)) + message, b""
    frames = [frame(SETTINGS, 0, 0), frame(HEADERS, END_HEADERS, 1, headers)]
    frames += [
        frame(DATA, 0, 1, body[at:][:FRAME_BYTES]) for at in range(0, len(body), FRAME_BYTES)
    ]
    with socket.create_connection(("127.0.0.1", port)) as server, server.makefile("rb") as incoming:
        server.sendall(PREFACE + b"".join(frames) + frame(DATA, END_STREAM, 1))
        while len(head := incoming.read(9)) == 9:
            kind, flags, payload = head[3], head[4], incoming.read(int.from_bytes(head[:3], "big"))
            if kind == DATA:
                reply += payload
            if kind in (SETTINGS, PING) and not flags & ACK:
                server.sendall(frame(kind, ACK, 0, payload if kind == PING else b""))
            if kind == RST_STREAM or (kind in (DATA, HEADERS) and flags & END_STREAM):
                break
    return reply[PREFIX.size :]


class Curio(Host):
    def __init__(self, rig: Rig) -> None:
        super().__init__(rig)
        self.process, self.port = rig.service, reserve_port(rig.cleanup)
        rig.service.flags.append(f"--grpc-listen=127.0.0.1:{self.port}")
        self.numbers = itertools.count(1)

    def start(self) -> None:
        """Curio needs no process besides the service."""

    def send(self, is_bad: bool = False) -> Task:
        request = spoiled(self.request) if is_bad else self.request
        task, (kind, proof_type) = Task(f"task-{next(self.numbers)}"), KINDS[self.kind]
        fields: list[tuple[int, int | bytes]] = [
            (1, task.mark.encode()),
            (2, kind),
            (4, proof_type),
        ]
        fields += [(11, proof) for proof in vanilla_proofs(request)]
        fields += [(21, int(request["miner_id"]))]
        fields += [(tag, bytes.fromhex(request.get(name, ""))) for name, tag in HEX_FIELDS.items()]
        message = protobuf.encode([(1, protobuf.encode(fields))])
        threading.Thread(target=self.prove, args=[task, message], daemon=True).start()
        return task

    def prove(self, task: Task, message: bytes) -> None:
        try:
            outcome = protobuf.strings(protobuf.strings(unary_call(self.port, message)).get(1, b""))
        except OSError as error:
            task.answer = Answer(error=repr(error))
            return
        cause = outcome.get(ERROR_MESSAGE, b"the call has failed").decode()
        task.answer = Answer(outcome[PROOF]) if PROOF in outcome else Answer(error=cause)

    def has_met_trouble(self, task: Task) -> bool:
        """Whether the service holds a call, or has this one as a job that waits for a fault."""
        if self.process.has_logged("its call is held"):
            return True
        jobs = self.rig.service.call(f"GET /proofs?request_id={task.mark}").json.get("jobs", [])
        return any(job.get("waiting_for") for job in jobs)
