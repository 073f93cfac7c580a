"""The cases in which the service must exit, or comes back with other keys."""

from cases import Manner, Moment
from oracle import signs
from oracle.checks import Oracle
from rig import faults
from rig.supplies import find_key
from rules import Rule
from stories.service import KEY, waiting_job
from waiting import NOTICE_SECONDS

# Exit codes. A service whose first worker cannot start may take that for a wrong set-up.
FAILURE, UNAVAILABLE = 1, 5


def lose_the_device(oracle: Oracle) -> None:
    """With no worker able to start, the process exits for its supervisor, and keeps its job."""
    service = oracle.service
    service.flags.append("--worker-start-timeout=15s")
    oracle.rig.start_services()
    waiting_job(oracle)
    outage = faults.strike(oracle.rig)
    service.must_answer = False
    if oracle.case.moment is Moment.START:
        service.kill()
        service.launch()
        oracle.exits(service, {FAILURE, UNAVAILABLE}, NOTICE_SECONDS)
    else:
        service.resume_prover()
        oracle.exits(service, {UNAVAILABLE}, NOTICE_SECONDS)
    oracle.has_struck(outage)
    oracle.spare_takes_over()
    outage.mend()
    service.start()
    oracle.recovers()


def change_keys(oracle: Oracle) -> None:
    """A proof of a development key is withheld under other keys, and given again under its own."""
    rig, service, kind = oracle.rig, oracle.service, oracle.case.kind
    service.start()
    job = oracle.post(kind, key=KEY)
    oracle.settles()
    service.kill()

    own_keys, own_flags = service.keys, service.flags
    service.keys = service.folder / "other-keys"
    service.keys.mkdir()
    if oracle.case.manner is Manner.IS_REPLACED:
        find_key(rig.supplies.program, service.keys, kind)
    else:
        service.flags = [flag for flag in own_flags if flag != "--dev-params"]
    service.start()
    read = service.call(f"GET /proofs/{job.id}")
    is_withheld = (read.json.get("error") or {}).get("code") == "keys_changed"
    oracle.check(Rule.KEYS, is_withheld, f"a read of {job} gets {read}")
    for reply in (read, service.call("GET /proofs")):
        has_proof = job.shown["proof"] in reply.text
        oracle.check(Rule.KEYS, not has_proof, f"it gives the proof: {reply}")

    other = service.keys, service.flags
    service.keys, service.flags = own_keys, own_flags
    oracle.has_stored_all()
    service.kill()
    service.keys, service.flags = other
    service.start()

    repeat = oracle.post(kind, key=KEY)
    oracle.check(Rule.KEYS, repeat.id != job.id, f"a repeat of {job} gets {repeat.reply}")
    if oracle.case.manner is Manner.IS_REPLACED:
        oracle.ends(Rule.KEYS, repeat)
        return
    oracle.expect(Rule.SAYS_WHY, {f"{repeat} waits for its key": lambda: repeat.waits_for == "key"})
    for purpose in (None, "any"):
        oracle.expect(Rule.SHOWS, signs.readiness(service, purpose, False))
