"""The jobs that a case has had accepted, and what must hold for them at every look."""

import base64
from dataclasses import dataclass

from calls import Json, Reply
from rig.service import Service
from rules import Breach, Rule
from samples import Kind

PARTITION_PROOF_BYTES = 192
UNENDED = ("queued", "running")


def is_proof(proof: bytes) -> bool:
    """Goes by its length. The service has upstream's verifier judge the rest."""
    return len(proof) > 0 and len(proof) % PARTITION_PROOF_BYTES == 0


@dataclass
class Job:
    id: str
    kind: Kind
    is_bad: bool
    # The service that accepted it, and the number of that start.
    home: Service
    start: int
    # The latest answer about it, and the latest that showed it.
    reply: Reply
    shown: Json
    has_been_durable: bool = False
    # The status and the proof of its end, once that has been called durable.
    durable_end: tuple[str, str | None] | None = None
    # Whether it is on a disk that is not mounted, so that the service cannot know of it.
    is_hidden: bool = False

    def __str__(self) -> str:
        return f"the {self.kind.value} job {self.id}"

    @property
    def is_in_memory(self) -> bool:
        return self.kind.is_post and self.home.starts == self.start and self.home.is_running()

    @property
    def has_ended(self) -> bool:
        return self.shown["status"] not in UNENDED

    @property
    def is_durable(self) -> bool:
        return bool(self.shown.get("durable", True))

    @property
    def waits_for(self) -> str | None:
        cause = self.shown.get("waiting_for")
        return cause["dependency"] if cause and cause["detail"] else None

    def note(self, reply: Reply) -> None:
        """Takes in an answer about the job."""
        self.reply = reply
        if reply.status == 503 or (reply.status == 404 and self.is_hidden):
            return
        if reply.status == 404:
            raise Breach(Rule.NO_LOSS, f"{self} is lost")
        if reply.status not in (200, 202):
            raise Breach(Rule.LIVES, f"a read of {self} gets {reply}")
        self.shown, self.is_hidden = reply.json, False
        self.has_been_durable |= self.is_durable
        end = self.shown["status"], self.shown["proof"]
        if self.durable_end not in (None, end):
            raise Breach(Rule.DURABLE, f"{self} had a durable end, and is now {reply}")
        if not self.has_ended:
            return
        if self.is_bad and (self.shown["error"] or {}).get("code") != "bad_sectors":
            raise Breach(Rule.BAD_INPUT, f"{self} has a damaged sector, and ends as {reply}")
        if not self.is_bad and not is_proof(base64.b64decode(self.shown["proof"] or "")):
            raise Breach(Rule.NO_LOSS, f"{self} is {end[0]}: {self.shown['error']}")
        if self.is_durable:
            self.durable_end = end


class Ledger:
    def __init__(self, services: list[Service]) -> None:
        self.services = services
        self.jobs: list[Job] = []
        # The ids of all that were ever in `jobs`.
        self.ids: set[str] = set()

    def add(self, service: Service, kind: Kind, reply: Reply, is_bad: bool) -> Job:
        job = Job(reply.json["id"], kind, is_bad, service, service.starts, reply, reply.json)
        self.jobs.append(job)
        self.ids.add(job.id)
        job.note(reply)
        return job

    def read(self, job: Job, service: Service) -> None:
        job.note(service.call(f"GET /proofs/{job.id}"))
        if job.reply.status == 503 and service is job.home and job.is_in_memory:
            raise Breach(Rule.PROVES, f"a read of {job} gets {job.reply}")

    def read_unsettled(self) -> None:
        """Reads each job where it was accepted or, while that service is down, at another."""
        up = [service for service in self.services if service.must_answer]
        for job in self.jobs:
            if job.durable_end is None and up and (job.home in up or job.has_been_durable):
                self.read(job, job.home if job.home in up else up[0])

    def forget_volatile(self, service: Service) -> None:
        """For when a service has exited. What it had only in memory may be gone."""
        self.jobs = [job for job in self.jobs if job.home is not service or job.has_been_durable]
        for job in self.jobs:
            if job.durable_end is None:
                job.shown |= {"status": "queued"}
