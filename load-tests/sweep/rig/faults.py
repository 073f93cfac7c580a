"""How each dependency is made sick, and mended."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from cases import Dependency, Manner
from rig.assembly import PROVER_FAULTS, Rig
from rig.postgres import FULL
from rig.sick_disk import SickDisk, Sickness, exchange
from rules import Breach, Rule
from samples import Kind

SICKNESSES = {
    Manner.FAILS: Sickness.FAILING,
    Manner.FILLS: Sickness.FULL,
    Manner.TURNS_READ_ONLY: Sickness.READ_ONLY,
    Manner.HANGS: Sickness.HUNG,
    Manner.STALLS: Sickness.HUNG,
    Manner.LACKS_DESCRIPTORS: Sickness.OUT_OF_DESCRIPTORS,
}
PROVER_FAULT_TEXTS = {
    Manner.FAILS: "crash",
    Manner.HANGS: "hang",
    Manner.VANISHES: "gone",
    Manner.VANISHES_FOR_GOOD: "gone",
    Manner.GOES_WRONG: "wrong",
}
REJECTION = "the verifier rejected a proof"
POINT_BYTES = 96


@dataclass
class Outage:
    mend: Callable[[], object]
    # Whether the program has met the fault. `None` if it cannot miss it, as with a killed server.
    has_struck: Callable[[], bool] | None = None


def strike_disk(disk: SickDisk, manner: Manner, folder: Path, *others: Path) -> Outage:
    """`others` are the files that the folder's links lead to."""
    if manner is Manner.VANISHES:
        mount_point = folder.with_name(f"{folder.name}-other-side")
        mount_point.mkdir()
        exchange(folder, mount_point)
        return Outage(lambda: exchange(folder, mount_point))
    disk.strike(SICKNESSES[manner], folder, *others)
    return Outage(disk.mend, disk.has_struck_a_call)


def strike_read_disk(disk: SickDisk, manner: Manner, folder: Path, *others: Path) -> Outage:
    """For a disk that the program only reads, so that being read-only is to strike no call."""
    outage = strike_disk(disk, manner, folder, *others)
    return Outage(outage.mend, disk.has_seen_a_call) if manner is Manner.TURNS_READ_ONLY else outage


def data_disk(rig: Rig, manner: Manner) -> Outage:
    return strike_disk(rig.service.disk, manner, rig.service.data)


def forbid_new_keys(rig: Rig) -> None:
    """With --dev-params, a service that has never seen a missing key would generate another."""
    rig.service.disk.strike(Sickness.READ_ONLY, rig.service.keys)


def key_disk(rig: Rig, manner: Manner) -> Outage:
    if manner is Manner.VANISHES:
        forbid_new_keys(rig)
    return strike_read_disk(rig.service.disk, manner, rig.service.keys, *rig.supplies.keys.values())


def with_swapped_points(key: Path) -> bytes:
    """The key, with the first two points of its list H in each other's places."""
    data = bytearray(key.read_bytes())
    # The list follows the verifying key, and its own length.
    first = key.with_suffix(".vk").stat().st_size + 4
    second, end = first + POINT_BYTES, first + 2 * POINT_BYTES
    data[first:end] = data[second:end] + data[first:second]
    return bytes(data)


def key_file(rig: Rig, manner: Manner) -> Outage:
    service, shared = rig.service, rig.supplies.keys[rig.case.kind]
    key, draft = service.key(rig.case.kind), service.folder / "draft"
    if manner in SICKNESSES:
        return strike_disk(service.disk, manner, key, shared)

    def mend() -> None:
        draft.symlink_to(shared)
        draft.replace(key)

    if manner is Manner.VANISHES:
        forbid_new_keys(rig)
        key.unlink()
        return Outage(mend)
    if manner is Manner.IS_CUT:
        with shared.open("rb") as whole:
            draft.write_bytes(whole.read(1 << 20))
        draft.replace(key)
        return Outage(mend)
    draft.write_bytes(with_swapped_points(shared))
    draft.replace(key)
    return Outage(mend, lambda: service.has_logged(REJECTION))


def prover(rig: Rig, manner: Manner) -> Outage:
    service, file = rig.service, rig.service.folder / PROVER_FAULTS / "prover-0"
    file.parent.mkdir()
    file.write_text(PROVER_FAULT_TEXTS[manner])
    # The log outlasts a service that drains, and /status does not.
    traces = {
        Manner.HANGS: ["the worker gave no answer"],
        Manner.GOES_WRONG: [REJECTION],
    }.get(manner, ["the worker ended", "the device is gone"])
    return Outage(file.unlink, lambda: any(map(service.has_logged, traces)))


def database(rig: Rig, manner: Manner) -> Outage:
    server = rig.database
    if manner is Manner.FAILS:
        server.kill()
        return Outage(server.start)
    if manner is Manner.HANGS:
        server.freeze()
        return Outage(server.thaw)
    if manner is Manner.FILLS:
        server.set_full(True)
        return Outage(lambda: server.set_full(False), lambda: server.has_logged(FULL))
    server.set_read_only(True)
    return Outage(lambda: server.set_read_only(False))


def link(rig: Rig, manner: Manner) -> Outage:
    if manner is Manner.HANGS:
        rig.link.hang()
    else:
        rig.link.cut()
    return Outage(rig.link.mend, lambda: rig.link.has_struck)


def fill_queue(rig: Rig) -> Outage:
    """One job waits for paused sealing, in a queue with one place."""
    service, request = rig.service, rig.supplies.requests[Kind.SNAP]
    service.call("PUT /sealing/pause")
    filler, surplus = (service.begin_post(request, key).finish() for key in ("filler", "surplus"))
    if (filler.status, surplus.status) != (202, 429):
        raise Breach(Rule.STAGING, f"the queue does not fill: {filler}, and then {surplus}")

    def mend() -> None:
        service.call(f"DELETE /proofs/{filler.json['id']}")
        service.call("DELETE /sealing/pause")

    return Outage(mend)


def whole_service(rig: Rig, manner: Manner) -> Outage:
    """A service that vanishes comes back without its jobs."""
    service = rig.service
    if manner is Manner.FILLS:
        return fill_queue(rig)
    if manner is Manner.HANGS:
        service.freeze()
        return Outage(service.thaw)
    service.kill()
    if manner is Manner.VANISHES:
        shutil.rmtree(service.data)
        shutil.copytree(rig.supplies.matrices, service.data / "matrices")
    return Outage(service.start)


def strike(rig: Rig) -> Outage:
    """Starts the case's fault, unless that is of a host's own disk."""
    how = {
        Dependency.DATA_DISK: data_disk,
        Dependency.KEY_DISK: key_disk,
        Dependency.KEY_FILE: key_file,
        Dependency.PROVER: prover,
        Dependency.DATABASE: database,
        Dependency.LINK: link,
        Dependency.SERVICE: whole_service,
    }
    return how[rig.case.dependency](rig, rig.case.manner)
