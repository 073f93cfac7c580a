"""The checks of a case, and the breaches that they have found."""

import time
import uuid
from collections.abc import Callable

from calls import Call, Reply
from cases import Dependency
from oracle import signs
from oracle.ledger import Job, Ledger
from oracle.outlook import Outlook
from rig.assembly import Rig
from rig.faults import Outage
from rig.process import Process
from rig.service import Service
from rules import Breach, Rule
from samples import Kind, spoiled
from waiting import NOTICE_SECONDS, PROOF_SECONDS, until

# One of these metrics must count a job that cannot be proved.
ALERTS = "proofd_jobs_stranded", "proofd_job_setbacks_total"
# A WinningPoSt that takes longer has lost its block.
EPOCH_SECONDS = 30


class Oracle:
    def __init__(self, rig: Rig) -> None:
        self.rig, self.case, self.service = rig, rig.case, rig.service
        self.ledger = Ledger(rig.services())
        self.outlook = Outlook(rig.case, frozenset())
        # The breaches that the case has gone on from. Any other is raised.
        self.breaches: list[Breach] = []
        # Tests of what must hold all the time. Each raises a breach.
        self.invariants: list[Callable[[], None]] = [self.all_live, self.ledger.read_unsettled]

    def all_live(self) -> None:
        for process in self.rig.processes:
            if process.must_answer and not process.is_running():
                raise Breach(Rule.LIVES, f"{process.name} has exited with {process.exit_code()}")
            if process.must_answer and isinstance(process, Service) and not process.is_healthy():
                raise Breach(Rule.LIVES, f"/healthz of {process.name} does not answer")

    def comes_true(self, test: Callable[[], object], seconds: float) -> bool:
        def look() -> object:
            for invariant in self.invariants:
                invariant()
            return test()

        return until(look, seconds)

    def require(
        self, rule: Rule, what: str, test: Callable[[], object], seconds: float = NOTICE_SECONDS
    ) -> None:
        """Waits for something that the case cannot go on without."""
        if not self.comes_true(test, seconds):
            raise Breach(rule, f"not within {seconds} s: {what}")

    def expect(self, rule: Rule, wanted: signs.Signs, seconds: float = NOTICE_SECONDS) -> None:
        """Waits until each sign has been seen."""
        unseen = dict(wanted)

        def are_all_seen() -> bool:
            for what in [what for what, test in unseen.items() if test()]:
                del unseen[what]
            return not unseen

        if not self.comes_true(are_all_seen, seconds):
            self.breaches.append(Breach(rule, f"not within {seconds} s: {'; '.join(unseen)}"))

    def check(self, rule: Rule, holds: object, otherwise: str) -> None:
        if not holds:
            self.breaches.append(Breach(rule, otherwise))

    def note_loaded_keys(self) -> None:
        """For just before the fault comes."""
        self.outlook = Outlook(self.case, self.service.loaded_kinds())

    def begin_post(self, kind: Kind, service: Service | None = None, key: str = "") -> Call:
        request = self.rig.supplies.requests[kind]
        return (service or self.service).begin_post(request, key or str(uuid.uuid4()))

    def accepted(self, kind: Kind, reply: Reply, service: Service | None = None) -> Job:
        if reply.status != 202:
            rule = Rule.PROVES if kind.is_post else Rule.NO_LOSS
            raise Breach(rule, f"a sound {kind.value} gets {reply}")
        return self.ledger.add(service or self.service, kind, reply, is_bad=False)

    def post(self, kind: Kind, service: Service | None = None, key: str = "") -> Job:
        return self.accepted(kind, self.begin_post(kind, service, key).finish(), service)

    def ends(self, rule: Rule, *jobs: Job) -> None:
        """The ledger holds that each end is the right one."""
        if not self.comes_true(lambda: all(job.has_ended for job in jobs), PROOF_SECONDS):
            job = next(job for job in jobs if not job.has_ended)
            raise Breach(rule, f"{job} has not ended in {PROOF_SECONDS} s: {job.reply}")

    def has_struck(self, outage: Outage) -> None:
        if outage.has_struck:
            self.require(Rule.STAGING, "the fault strikes", outage.has_struck, PROOF_SECONDS)

    def shows_fault(self) -> None:
        # A prover is set aside only after several jobs have failed on it.
        is_slow = "prover" in self.outlook.obstacles(self.case.kind)
        wanted = signs.of_fault(self.service, self.outlook)
        self.expect(Rule.SHOWS, wanted, PROOF_SECONDS if is_slow else NOTICE_SECONDS)

    def is_refused_for_now(self, reply: Reply) -> None:
        is_for_now = reply.status == 503 and "retry-after" in reply.headers
        self.check(Rule.DURABLE, is_for_now, f"sealing that cannot be stored gets {reply}")

    def proves_promptly(self) -> Job:
        """A PoSt that no other job is ahead of must not be held up by the fault."""
        self.ends(Rule.PROVES, *filter(self.must_end, self.ledger.jobs))
        start, job = time.monotonic(), self.post(self.case.bystander)
        job.note(self.service.call(f"GET /proofs/{job.id}?wait={EPOCH_SECONDS}"))
        seconds = time.monotonic() - start
        is_prompt = job.has_ended and seconds < EPOCH_SECONDS
        self.check(Rule.PROVES, is_prompt, f"after {seconds:.0f} s, {job} is {job.shown['status']}")
        return job

    def stores_nothing(self, post: Job) -> None:
        """For when a fault of the store shows, and this PoSt has come since."""
        self.check(Rule.DURABLE, not post.has_been_durable, f"{post} is called durable")
        counts = [self.service.status().get("volatile_posts")]
        counts += [self.service.metric("proofd_posts_volatile")]
        self.check(Rule.SHOWS, all(counts), f"the volatile PoSts are counted as {counts}")
        self.is_refused_for_now(self.begin_post(Kind.SNAP).finish())

    def rejects_bad_input(self) -> None:
        """A damaged sector is found in its job's turn, so that job must end if a sound one must."""
        kind = self.case.bystander
        request = self.rig.supplies.requests[kind]
        reply = self.service.begin_post(request | {"randomness": "00"}, "malformed").finish()
        self.check(Rule.BAD_INPUT, reply.status in (400, 422), f"a malformed PoSt gets {reply}")
        reply = self.service.begin_post(spoiled(request), "damaged").finish()
        if reply.status == 202:
            self.ledger.add(self.service, kind, reply, is_bad=True)
        else:
            self.check(Rule.BAD_INPUT, reply.status == 422, f"a damaged PoSt gets {reply}")

    def must_end(self, job: Job) -> bool:
        """Whether the sick service must end this job while the fault lasts."""
        needs_store = self.outlook.store_fault and not job.is_in_memory
        return not (self.outlook.obstacles(job.kind) or needs_store or job.is_hidden)

    def says_why(self, job: Job) -> bool:
        """Whether a job that the sick service need not end is as it should be."""
        if obstacles := self.outlook.obstacles(job.kind):
            if job.has_ended and not job.is_bad and not self.outlook.is_in_doubt(job.kind):
                raise Breach(Rule.STAGING, f"{job} has been proved in spite of the fault")
            return job.waits_for in obstacles or job.has_ended
        # Its end may have been stored just in time, and a sick store may not be read at all.
        return job.waits_for == self.outlook.store_fault or job.has_ended or job.reply.status == 503

    def proves_or_waits(self) -> None:
        """While the fault lasts, each job ends if it can, and else says what it waits for."""
        jobs = [job for job in self.ledger.jobs if not job.is_hidden and not job.has_ended]
        self.ends(Rule.PROVES, *filter(self.must_end, jobs))
        waiting = [job for job in jobs if not self.must_end(job)]
        unexplained = list(waiting)

        def have_all_said_why() -> bool:
            unexplained[:] = [job for job in unexplained if not self.says_why(job)]
            return not unexplained

        self.comes_true(have_all_said_why, NOTICE_SECONDS)
        for job in unexplained:
            state = f"{job.shown['status']}, and waits for {job.shown.get('waiting_for')}"
            self.breaches.append(Breach(Rule.SAYS_WHY, f"{job} is {state}"))
        if any(self.outlook.obstacles(job.kind) and not job.has_ended for job in waiting):
            what = f"{' or '.join(ALERTS)} is above 0"
            self.expect(Rule.SAYS_WHY, {what: lambda: any(map(self.service.metric, ALERTS))})

    def spare_takes_over(self) -> None:
        """Resumes the sound prover, which must end a new job and all that it can reach."""
        if not self.rig.spare:
            return
        (spare, index), case = self.rig.spare, self.case
        spare.resume_prover(index)
        has_store = case.dependency is not Dependency.DATABASE
        is_blocked = has_store and not self.outlook.can_prove(case.kind)
        self.ends(Rule.HANDS_OVER, self.post(case.kind if is_blocked else case.bystander, spare))

        def have_all_ended() -> bool:
            for job in self.ledger.jobs:
                if job.has_been_durable and not job.has_ended:
                    self.ledger.read(job, spare)
            return all(job.has_ended for job in self.ledger.jobs if job.has_been_durable)

        if has_store:
            self.require(Rule.HANDS_OVER, "every stored job ends", have_all_ended, PROOF_SECONDS)

    def exits(self, process: Process, codes: set[int], seconds: float) -> None:
        self.require(Rule.STOPS, f"{process.name} exits", lambda: not process.is_running(), seconds)
        found = process.exit_code()
        self.check(Rule.STOPS, found in codes, f"{process.name} exits with {found}, not {codes}")

    def settles(self) -> None:
        jobs = self.ledger.jobs
        self.ends(Rule.RECOVERS, *jobs)
        self.require(
            Rule.RECOVERS, "every end is durable", lambda: all(j.durable_end for j in jobs)
        )

    def recovers(self) -> None:
        """For when the fault has been mended."""
        self.settles()
        self.expect(Rule.RECOVERS, signs.of_health(self.service, self.outlook), PROOF_SECONDS)

    def proves_again(self) -> None:
        self.rig.pause_spare()
        self.post(self.case.kind)
        self.settles()

    def has_stored_all(self) -> None:
        """Kills the service. The next process must have each job once, as it ended."""
        self.service.kill()
        self.service.flags = [flag for flag in self.service.flags if "--preload" not in flag]
        self.service.start()

        def is_read(job: Job) -> bool:
            self.ledger.read(job, self.service)
            return job.reply.status == 200

        self.require(Rule.DURABLE, "each job is read", lambda: all(map(is_read, self.ledger.jobs)))
        extra = [job for job in self.service.jobs() if job["id"] not in self.ledger.ids]
        self.check(Rule.NO_LOSS, not extra, f"no answer has named these jobs: {extra}")
