"""The cases with no host."""

from calls import NO_ANSWER, Call
from cases import Dependency, Moment
from oracle.checks import Oracle
from oracle.ledger import Job
from rig import faults
from rig.faults import Outage
from rig.service import DRAIN_SECONDS
from rules import Rule
from waiting import ANSWER_SECONDS, PROOF_SECONDS

# The Idempotency-Key of the case's own job.
KEY = "the job"
# How long a process may take to exit, once its drain's time is up.
EXIT_SECONDS = 20


# The fault, and the case's own job unless that has been refused.
Struck = tuple[Outage, Job | None]


def await_preloading(oracle: Oracle) -> None:
    service = oracle.service
    oracle.require(Rule.STAGING, "it is ready", lambda: service.readiness() == 200, PROOF_SECONDS)


def strike(oracle: Oracle) -> Outage:
    oracle.note_loaded_keys()
    return faults.strike(oracle.rig)


def waiting_job(oracle: Oracle) -> Job:
    oracle.service.pause_prover()
    job = oracle.post(oracle.case.kind, key=KEY)
    oracle.require(Rule.STAGING, f"{job} is stored", lambda: job.is_durable)
    return job


def running_job(oracle: Oracle) -> Job:
    oracle.service.freeze_workers()
    job = oracle.post(oracle.case.kind, key=KEY)
    oracle.require(Rule.STAGING, f"{job} runs", lambda: job.shown["status"] == "running")
    oracle.require(Rule.STAGING, f"{job} is stored", lambda: job.is_durable)
    return job


def await_upload(oracle: Oracle) -> None:
    oracle.require(Rule.STAGING, "an upload begins", lambda: oracle.service.status().get("uploads"))


def strike_at_start(oracle: Oracle) -> Struck:
    job = waiting_job(oracle)
    oracle.service.kill()
    outage = faults.strike(oracle.rig)
    is_single = not oracle.rig.spare
    job.is_hidden = is_single and oracle.outlook.takes_bare_mount_point
    oracle.service.start()
    return outage, job


def strike_on_arrival(oracle: Oracle) -> Struck:
    kind = oracle.case.kind
    upload = oracle.begin_post(kind, key=KEY)
    await_upload(oracle)
    outage = strike(oracle)
    reply = upload.finish()
    if oracle.outlook.store_fault and not kind.is_post and reply.status != 202:
        oracle.is_refused_for_now(reply)
        return outage, None
    return outage, oracle.accepted(kind, reply)


def strike_while_waiting(oracle: Oracle) -> Struck:
    job = waiting_job(oracle)
    outage = strike(oracle)
    oracle.service.resume_prover()
    return outage, job


def strike_while_running(oracle: Oracle) -> Struck:
    job = running_job(oracle)
    outage = strike(oracle)
    oracle.service.thaw_workers()
    return outage, job


def serve_while_sick(oracle: Oracle, outage: Outage) -> None:
    # These come before the service can have noticed the fault. With the case's own job, they are
    # also enough to have a prover set aside.
    for _ in range(2):
        oracle.post(oracle.case.bystander)
    oracle.has_struck(outage)
    oracle.shows_fault()
    if oracle.outlook.can_prove(oracle.case.bystander):
        post = oracle.proves_promptly()
        if oracle.outlook.store_fault:
            oracle.stores_nothing(post)
    oracle.rejects_bad_input()
    oracle.proves_or_waits()


def drain_while_sick(oracle: Oracle) -> Struck:
    """A job runs and a PoSt's body is arriving when the service is told to stop."""
    service, case = oracle.service, oracle.case
    own = running_job(oracle)
    if case.moment is Moment.STOPS:
        outage = strike(oracle)
        oracle.has_struck(outage)
        oracle.shows_fault()
    upload = oracle.begin_post(case.bystander)
    await_upload(oracle)
    service.terminate()
    if case.moment is Moment.DRAINS:
        oracle.require(Rule.SHOWS, "/readyz shows the drain", lambda: service.readiness() == 503)
        outage = strike(oracle)
    jobs = [own, oracle.accepted(case.bystander, upload.finish())]
    # A frozen prover meets its fault only once it is thawed.
    if case.dependency is not Dependency.PROVER:
        oracle.has_struck(outage)
        status = service.readiness("any")
        oracle.check(Rule.SHOWS, status == 200, f"in a drain, /readyz?for=any is {status}")

    owed = list(filter(oracle.must_end, jobs))
    wait = DRAIN_SECONDS + EXIT_SECONDS
    reads = [
        Call(service.port, f"GET /proofs/{job.id}?wait={wait}", seconds=wait + ANSWER_SECONDS)
        for job in owed
    ]
    # Connections are accepted in turn, so this answer shows that the service has the reads.
    oracle.check(Rule.LIVES, service.is_healthy(), "in a drain, /healthz does not answer")
    service.thaw_workers()
    for job, read in zip(owed, reads, strict=True):
        if (reply := read.finish()).status != NO_ANSWER:
            job.note(reply)
        oracle.check(Rule.PROVES, job.has_ended, f"the drain does not end {job}: {reply}")
    oracle.exits(service, {0}, wait)
    oracle.has_struck(outage)
    oracle.ledger.forget_volatile(service)
    return outage, own


STRIKES = {
    Moment.START: strike_at_start,
    Moment.ARRIVES: strike_on_arrival,
    Moment.WAITS: strike_while_waiting,
    Moment.RUNS: strike_while_running,
}


def run(oracle: Oracle) -> None:
    service, case = oracle.service, oracle.case
    oracle.rig.start_services()
    await_preloading(oracle)
    # This loads the bystanders' key, and shows that the prover was sound.
    oracle.post(case.bystander)
    oracle.settles()

    if case.moment in STRIKES:
        outage, own = STRIKES[case.moment](oracle)
        serve_while_sick(oracle, outage)
    else:
        outage, own = drain_while_sick(oracle)
    oracle.spare_takes_over()

    outage.mend()
    if case.moment not in STRIKES:
        service.start()
    oracle.recovers()
    # This comes first, since a service that has yet to see its development key cannot tell that a
    # stored proof is of that key, and so makes it again.
    oracle.proves_again()
    # A careful client repeats its request. That finds its job, or makes it if it was refused.
    repeat = oracle.post(case.kind, key=KEY)
    oracle.check(
        Rule.NO_LOSS, not own or own.id == repeat.id, f"a repeat of {own} has made {repeat}"
    )
    oracle.settles()
    oracle.has_stored_all()
