#!/usr/bin/env python3
"""Runs proofd in containers amid bad input, hang-ups, cancels, kills and a disk that fills.

It fails if the kernel kills a process for memory, if a service exits by itself, or if an accepted
job is lost, ends wrongly, or ends in two ways. Only what a service has called not durable may be
lost, and only with that service's process. README.md has the commands.
"""

import argparse
import base64
import contextlib
import gzip
import http.client
import json
import os
import random
import socket
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

Json = dict[str, Any]
ENDS = ("succeeded", "failed", "cancelled")
# How long the last jobs get to end, once the faults have stopped.
SETTLING_SECONDS = 600


def docker(*words: str) -> bytes:
    return subprocess.run(["docker", *words], check=True, stdout=subprocess.PIPE).stdout


class Replica:
    """A service in a container, with a memory limit and no swap."""

    def __init__(self, args: argparse.Namespace, number: int) -> None:
        self.port: int = args.port + number
        self.name = f"proofd-chaos-{self.port}"
        self.restarts_begun = self.restarts_done = 0
        data = args.disk / f"data-{number}"
        data.mkdir()
        flags = [f"--listen=127.0.0.1:{self.port}", "--dev-params", "--backend=cpu"]
        flags += ["--data-dir=/data", "--params-dir=/keys", "--drain-timeout=3s"]
        if args.database_url:
            flags += [f"--database-url={args.database_url}", "--lease=5s"]
        docker(
            *("run", "--detach", "--network=host", f"--name={self.name}"),
            *(f"--memory={args.memory}", f"--memory-swap={args.memory}", f"--user={os.getuid()}"),
            *(f"--volume={data}:/data", f"--volume={args.keys}:/keys"),
            *(args.image, "serve", *flags),
        )

    def state(self) -> Json:
        state: Json = json.loads(docker("inspect", self.name))[0]["State"]
        return state

    def restart(self, signal: str) -> None:
        self.restarts_begun += 1
        docker("restart", f"--signal={signal}", self.name)
        self.restarts_done += 1

    def call(
        self, method: str, path: str, body: bytes = b"", headers: dict[str, str] | None = None
    ) -> tuple[int, Json]:
        """The status is 0 if no answer came."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        try:
            connection.request(method, path, body, headers or {})
            answer = connection.getresponse()
            return answer.status, json.loads(answer.read())
        except (OSError, http.client.HTTPException):
            return 0, {}
        finally:
            connection.close()


class Process:
    """The process that a replica has now, or else the next one. It is made before a call."""

    def __init__(self, replica: Replica) -> None:
        self.replica, self.earlier_restarts = replica, replica.restarts_done

    def may_be_gone(self) -> bool:
        return self.replica.restarts_begun > self.earlier_restarts


@dataclass
class Submission:
    """A request that a careful client follows until its job's end is durable."""

    body: bytes
    headers: dict[str, str]
    allowed_ends: set[str]
    is_unwanted: bool = False
    job: str = ""
    # The process that has the job in its memory, until the job has been called durable.
    keeper: Process | None = None
    # An end that was not called durable, and the process that gave it.
    volatile_end: tuple[Json, Process] | None = None
    durable_end: Json | None = None
    # Held for each call about the job, so that the answers are judged in their order.
    turn: threading.Lock = field(default_factory=threading.Lock)


class Run:
    def __init__(self, args: argparse.Namespace, replicas: list[Replica]) -> None:
        self.args, self.replicas = args, replicas
        self.calm = threading.Event()
        self.submissions: list[Submission] = []
        self.faults: list[str] = []
        self.counts: Counter[str] = Counter()
        self.small, self.large = self.sample(3), self.sample(3000)
        self.packed, self.bomb = gzip.compress(self.small), gzip.compress(b" " * (100 << 20))

    def sample(self, sectors: int) -> bytes:
        flags = ("--kind=window_post", f"--sectors={sectors}")
        return docker("run", "--rm", self.args.image, "sample", *flags)

    def submit(
        self, rng: random.Random, body: bytes, ends: set[str], encoding: str = "identity"
    ) -> Submission:
        headers = {"Idempotency-Key": rng.randbytes(16).hex(), "Content-Encoding": encoding}
        submission = Submission(body, headers, ends)
        self.post(rng, submission)
        self.submissions.append(submission)
        return submission

    def post(self, rng: random.Random, submission: Submission) -> None:
        """Posts a request until it is accepted."""
        while True:
            process = Process(rng.choice(self.replicas))
            status, job = process.replica.call(
                "POST", "/proofs", submission.body, submission.headers
            )
            if status == 202:
                submission.job, submission.volatile_end = job["id"], None
                submission.keeper = None if job["durable"] else process
                self.counts["jobs accepted before they were durable"] += not job["durable"]
                return
            if status not in (0, 429, 503):
                raise AssertionError(f"a sound request was refused: {job}")
            self.counts["posts tried again"] += 1
            time.sleep(1)

    def post_sound(self, rng: random.Random) -> None:
        body, encoding = rng.choice([(self.small, "identity"), (self.packed, "gzip")])
        self.submit(rng, body, {"succeeded"}, encoding)

    def post_and_cancel(self, rng: random.Random) -> None:
        body = rng.choice([self.small, self.large])
        submission = self.submit(rng, body, {"succeeded", "cancelled"})
        time.sleep(rng.uniform(0, 2))
        submission.is_unwanted = True
        while self.observe(rng, submission) in (0, 503):
            time.sleep(1)

    def post_a_bad_sector(self, rng: random.Random) -> None:
        request = json.loads(self.small)
        proof = bytearray(base64.b64decode(request["vanilla_proofs"][0]))
        proof[200] ^= 1
        request["vanilla_proofs"][0] = base64.b64encode(proof).decode()
        self.submit(rng, json.dumps(request).encode(), {"bad_sectors"})

    def post_malformed(self, rng: random.Random) -> None:
        long = b'{"kind":"porep","vanilla_proofs":"' + b"\x7f" * (rng.randrange(30) << 20) + b'"}'
        cut = self.large[: rng.randrange(len(self.large) - 2)]
        bodies = [(long, "identity"), (cut, "identity"), (rng.randbytes(999), "zstd")]
        body, encoding = rng.choice([*bodies, (self.bomb, "gzip")])
        replica = rng.choice(self.replicas)
        status, answer = replica.call("POST", "/proofs", body, {"Content-Encoding": encoding})
        if status not in (0, 400, 422, 503):
            raise AssertionError(f"a malformed request got {status}: {answer}")

    def hang_up(self, rng: random.Random) -> None:
        """Opens many connections, leaves each at some point of a request, and closes them."""
        head = f"POST /proofs HTTP/1.1\r\nContent-Length: {len(self.large)}\r\n\r\n".encode()
        address = ("127.0.0.1", rng.choice(self.replicas).port)
        with contextlib.ExitStack() as streams, contextlib.suppress(OSError):
            for _ in range(rng.choice([5, 50, 900])):
                stream = streams.enter_context(socket.create_connection(address, timeout=10))
                sent = rng.randrange(len(head) if rng.random() < 0.99 else 4 << 20)
                stream.sendall((head + self.large[:sent])[:sent])
            time.sleep(rng.uniform(0, 5))

    def check_alive(self, replica: Replica) -> None:
        state = replica.state()
        if state["OOMKilled"] or not state["Running"]:
            self.faults.append(f"{replica.name} was killed for memory, or has exited: {state}")

    def restart(self, rng: random.Random) -> None:
        replica = rng.choice(self.replicas)
        self.check_alive(replica)
        replica.restart(rng.choice(["KILL", "TERM"]))

    def fill_disk(self, rng: random.Random) -> None:
        filler = self.args.disk / "filler"
        with contextlib.suppress(OSError), filler.open("wb", buffering=0) as file:
            while True:
                file.write(bytes(4096 * 64))
        self.calm.wait(rng.uniform(1, 25))
        filler.unlink(missing_ok=True)

    def observe(self, rng: random.Random, submission: Submission) -> int:
        """Reads a job, or cancels one that is unwanted, and returns the answer's status."""
        with submission.turn:
            job, keeper = submission.job, submission.keeper
            # No other replica need know of a job that is not durable.
            process = Process(keeper.replica if keeper else rng.choice(self.replicas))
            method = "DELETE" if submission.is_unwanted and not submission.durable_end else "GET"
            status, now = process.replica.call(method, f"/proofs/{job}")
            if status == 404:
                if not (keeper and keeper.may_be_gone()):
                    raise AssertionError(f"{job} is lost")
                self.counts["jobs that were not durable, and went with their process"] += 1
                self.post(rng, submission)
            if status == 200:
                self.judge(submission, now, process)
            return status

    def judge(self, submission: Submission, now: Json, process: Process) -> None:
        job, has_ended = submission.job, now["status"] in ENDS
        if submission.durable_end:
            if now != submission.durable_end:
                raise AssertionError(
                    f"{job} has ended as {submission.durable_end}, and is now {now}"
                )
            return
        if now["durable"]:
            submission.keeper = None
        earlier, giver = submission.volatile_end or ({}, None)
        if has_ended and now["durable"]:
            submission.durable_end = now
        elif has_ended:
            submission.volatile_end = now, process
        # Another replica shows no end until the store has it.
        must_agree = (
            giver and not giver.may_be_gone() and (has_ended or giver.replica is process.replica)
        )
        if must_agree and earlier | {"durable": now["durable"]} != now:
            raise AssertionError(f"{job} has ended as {earlier}, and with no restart is now {now}")
        if has_ended:
            end = (now["error"] or {}).get("code", now["status"])
            self.counts[f"jobs that ended: {end}"] += now["durable"]
            if end not in submission.allowed_ends:
                raise AssertionError(f"{job} has ended wrongly: {now}")

    def unended(self) -> list[Submission]:
        return [submission for submission in self.submissions if not submission.durable_end]

    def watch(self, rng: random.Random) -> None:
        for submission in self.unended():
            self.observe(rng, submission)

    def repeat(self, action: Callable[[random.Random], None], mean_seconds: float) -> None:
        rng = random.Random(f"{self.args.seed} {action.__name__}")
        while not self.calm.wait(rng.uniform(0, 2 * mean_seconds)):
            try:
                action(rng)
            except AssertionError as fault:
                self.faults.append(str(fault))
            self.counts[action.__name__] += 1

    def run(self) -> None:
        actions = [
            (self.post_sound, 6),
            (self.post_and_cancel, 8),
            (self.post_a_bad_sector, 10),
            (self.post_malformed, 5),
            (self.hang_up, 8),
            (self.restart, 45),
            (self.fill_disk, 60),
            (self.watch, 0.5),
        ]
        with ThreadPoolExecutor(len(actions)) as pool:
            loops = [pool.submit(self.repeat, *action) for action in actions]
            try:
                time.sleep(60 * self.args.minutes)
            finally:
                self.calm.set()
            for loop in loops:
                loop.result()

        rng, deadline = random.Random(self.args.seed), time.monotonic() + SETTLING_SECONDS
        while self.unended() and time.monotonic() < deadline:
            self.watch(rng)
            time.sleep(1)
        self.faults += [f"{submission.job} has no durable end" for submission in self.unended()]
        for submission in self.submissions:
            self.observe(rng, submission)
        _, page = self.replicas[0].call("GET", "/proofs?limit=1000")
        known = {submission.job for submission in self.submissions}
        extra = [job["id"] for job in page["jobs"] if job["id"] not in known]
        self.faults += [f"{job} is a second job for one request" for job in extra]
        for replica in self.replicas:
            self.check_alive(replica)


def main() -> int:
    def folder(text: str) -> Path:
        return Path(text).resolve(strict=True)

    parser = argparse.ArgumentParser(description=__doc__)
    option = parser.add_argument
    option("--disk", type=folder, required=True, help="an empty, small file system: it is filled")
    option("--keys", type=folder, required=True, help="a folder for development keys")
    option("--image", default="proofd")
    option("--memory", default="512m", help="each container's limit")
    option("--minutes", type=float, default=20)
    option("--seed", type=int, default=1)
    option("--port", type=int, default=19830, help="the first replica's")
    option("--database-url", help="an empty database, for a fleet of three")
    args = parser.parse_args()
    if not args.disk.is_mount() or any(args.disk.iterdir()):
        parser.error("--disk is to be the root of an empty file system")

    with contextlib.ExitStack() as containers:
        replicas = []
        for number in range(3 if args.database_url else 1):
            replicas.append(Replica(args, number))
            containers.callback(docker, "rm", "--force", replicas[-1].name)
        run = Run(args, replicas)
        run.run()
    for name, count in sorted(run.counts.items()):
        print(f"{count:6} {name}")
    print(*run.faults, sep="\n", end="\n" if run.faults else "no fault\n")
    return 1 if run.faults else 0


if __name__ == "__main__":
    sys.exit(main())
