#!/usr/bin/env python3
"""Runs proofd in containers amid bad input, hang-ups, cancels, kills and a disk that fills.

It fails if the kernel kills a process for memory, if a service exits by itself, or if an accepted
job is lost, ends wrongly, or ends in two ways. README.md has the commands.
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
from dataclasses import dataclass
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


@dataclass
class Accepted:
    allowed_ends: set[str]
    end: Json | None = None


class Run:
    def __init__(self, args: argparse.Namespace, replicas: list[Replica]) -> None:
        self.args, self.replicas = args, replicas
        self.calm = threading.Event()
        self.jobs: dict[str, Accepted] = {}
        self.faults: list[str] = []
        self.counts: Counter[str] = Counter()
        self.small, self.large = self.sample(3), self.sample(3000)
        self.packed, self.bomb = gzip.compress(self.small), gzip.compress(b" " * (100 << 20))

    def sample(self, sectors: int) -> bytes:
        flags = ("--kind=window_post", f"--sectors={sectors}")
        return docker("run", "--rm", self.args.image, "sample", *flags)

    def submit(
        self, rng: random.Random, body: bytes, ends: set[str], encoding: str = "identity"
    ) -> str:
        """Posts a job until it is accepted, as a careful client does."""
        headers = {"Idempotency-Key": rng.randbytes(16).hex(), "Content-Encoding": encoding}
        while True:
            status, answer = rng.choice(self.replicas).call("POST", "/proofs", body, headers)
            if status == 202:
                self.jobs[answer["id"]] = Accepted(ends)
                return str(answer["id"])
            if status not in (0, 429, 503):
                raise AssertionError(f"a sound request was refused: {answer}")
            self.counts["posts tried again"] += 1
            time.sleep(1)

    def cancel(self, rng: random.Random, job: str) -> None:
        while rng.choice(self.replicas).call("DELETE", f"/proofs/{job}")[0] in (0, 503):
            time.sleep(1)

    def post_sound(self, rng: random.Random) -> None:
        body, encoding = rng.choice([(self.small, "identity"), (self.packed, "gzip")])
        self.submit(rng, body, {"succeeded"}, encoding)

    def post_and_cancel(self, rng: random.Random) -> None:
        job = self.submit(rng, rng.choice([self.small, self.large]), {"succeeded", "cancelled"})
        time.sleep(rng.uniform(0, 2))
        self.cancel(rng, job)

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
        docker("restart", f"--signal={rng.choice(['KILL', 'TERM'])}", replica.name)

    def fill_disk(self, rng: random.Random) -> None:
        filler = self.args.disk / "filler"
        with contextlib.suppress(OSError), filler.open("wb", buffering=0) as file:
            while True:
                file.write(bytes(4096 * 64))
        self.calm.wait(rng.uniform(1, 25))
        filler.unlink(missing_ok=True)

    def observe(self, job: str, rng: random.Random) -> None:
        accepted = self.jobs[job]
        status, now = rng.choice(self.replicas).call("GET", f"/proofs/{job}")
        if status == 404:
            raise AssertionError(f"{job} is lost")
        if status == 200 and accepted.end not in (None, now):
            raise AssertionError(f"{job} has ended as {accepted.end}, and is now {now}")
        if status == 200 and now["status"] in ENDS and accepted.end is None:
            accepted.end, end = now, (now["error"] or {}).get("code", now["status"])
            self.counts[f"jobs that ended: {end}"] += 1
            if end not in accepted.allowed_ends:
                raise AssertionError(f"{job} has ended wrongly: {now}")

    def unended(self) -> list[str]:
        return [job for job, accepted in list(self.jobs.items()) if accepted.end is None]

    def watch(self, rng: random.Random) -> None:
        for job in self.unended():
            self.observe(job, rng)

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
        self.faults += [f"{job} has not ended" for job in self.unended()]
        for job in self.jobs:
            self.observe(job, rng)
        _, page = self.replicas[0].call("GET", "/proofs?limit=1000")
        extra = [job["id"] for job in page["jobs"] if job["id"] not in self.jobs]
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
