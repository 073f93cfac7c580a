"""The cases, as products of deployments, faults, moments and kinds of job."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum, auto

from samples import Kind


class Deployment(Enum):
    # One service alone.
    SERVICE = auto()
    # One service with two provers, of which the second stays sound.
    PAIR = auto()
    # Two replicas on a PostgreSQL of the case's own, of which the second stays sound.
    FLEET = auto()
    # The last three are a service with `lotus-worker`, `processor` or gRPC's `Prove`, under a
    # stand-in for the provider's program, which is called the host.
    LOTUS = auto()
    PROCESSOR = auto()
    CURIO = auto()


class Dependency(Enum):
    DATA_DISK = auto()
    KEY_DISK = auto()
    # The file of the key that the case's job needs.
    KEY_FILE = auto()
    PROVER = auto()
    # The server, for both replicas.
    DATABASE = auto()
    # The sick replica's way to the database.
    LINK = auto()
    # The whole service, as a host sees it.
    SERVICE = auto()
    # The data folder of `lotus-worker`.
    WORKER_DISK = auto()
    # Where some of a PoSt's sectors are.
    STORAGE = auto()
    # Where a Lotus miner lists the storage of each sector.
    INDEX = auto()


class Manner(Enum):
    # `rig/faults.py` has how each dependency is made sick in each manner.

    # Calls give errors, or the process is killed.
    FAILS = auto()
    # A disk or the database refuses writes for lack of room, or a service's queue is full.
    FILLS = auto()
    TURNS_READ_ONLY = auto()
    HANGS = auto()
    # A disk is unmounted, a file or a device is gone, a link is cut, or a service loses its data.
    VANISHES = auto()
    # A key loses all but its start.
    IS_CUT = auto()
    # A key or a prover seems sound, and gives wrong proofs.
    GOES_WRONG = auto()
    # A hang that ends within the host's --read-timeout.
    STALLS = auto()
    # No file can be opened, for lack of descriptors in the process.
    LACKS_DESCRIPTORS = auto()
    # Lotus's storage answers 401, or a proxy answers for it with 502.
    REFUSES = auto()
    RESTARTS = auto()
    # A prover's device does not come back, so the service must exit.
    VANISHES_FOR_GOOD = auto()
    # The service restarts with a development key of another setup.
    IS_REPLACED = auto()
    # The service restarts without --dev-params.
    IS_DISOWNED = auto()


class Moment(Enum):
    # The fault is there before the process starts, and a job is left from the process before.
    START = auto()
    # The fault comes halfway through a job's upload, or just before a host's task.
    ARRIVES = auto()
    # The fault comes while a job is queued.
    WAITS = auto()
    # The fault comes while a job runs.
    RUNS = auto()
    # The process is told to stop while a job runs, and then the fault comes.
    DRAINS = auto()
    # The fault comes while a job runs, and once it shows the process is told to stop.
    STOPS = auto()


def word(member: Enum) -> str:
    return member.name.lower().replace("_", "-")


@dataclass(frozen=True)
class Case:
    deployment: Deployment
    dependency: Dependency
    manner: Manner
    moment: Moment
    kind: Kind

    @property
    def name(self) -> str:
        fault = f"{word(self.dependency)}-{word(self.manner)}"
        return f"{word(self.deployment)}/{fault}/{word(self.moment)}/{word(self.kind)}"

    @property
    def has_host(self) -> bool:
        return self.deployment in (Deployment.LOTUS, Deployment.PROCESSOR, Deployment.CURIO)

    @property
    def bystander(self) -> Kind:
        """The kind of the PoSts that come beside the case's job. It has another key."""
        return Kind.WINDOW if self.kind is Kind.WINNING else Kind.WINNING

    @property
    def kinds(self) -> set[Kind]:
        """Those whose keys the case needs."""
        return {self.kind} if self.has_host else {self.kind, self.bystander}


Fault = tuple[Dependency, Manner]


def faults(dependency: Dependency, *manners: Manner) -> list[Fault]:
    return [(dependency, manner) for manner in manners]


def product(
    deployment: Deployment, some: list[Fault], moments: Iterable[Moment], *kinds: Kind
) -> list[Case]:
    rows = itertools.product(some, moments, kinds)
    return [Case(deployment, *fault, moment, kind) for fault, moment, kind in rows]


def all_cases() -> list[Case]:
    """A sealing job costs several times what a PoSt does. So sealing meets the store's faults at
    every moment, since its path through the store is its own, and other faults at a few."""
    service, pair, fleet, lotus, processor, curio = Deployment
    start, arrives, waits, runs, drains, stops = Moment
    porep, snap, window, winning = Kind
    fails, fills, read_only, hangs, vanishes = list(Manner)[:5]
    always = [start, arrives, waits, runs, drains]

    data_disk = faults(Dependency.DATA_DISK, fails, fills, read_only, hangs, vanishes)
    key_disk = faults(Dependency.KEY_DISK, fails, read_only, hangs, vanishes)
    key_file = faults(Dependency.KEY_FILE, fails, hangs, vanishes, Manner.IS_CUT)
    wrong_key = faults(Dependency.KEY_FILE, Manner.GOES_WRONG)
    prover = faults(Dependency.PROVER, fails, hangs, vanishes, Manner.GOES_WRONG)
    database = faults(Dependency.DATABASE, fails, fills, read_only, hangs)
    database += faults(Dependency.LINK, hangs, vanishes)
    keys_and_prover = key_disk + key_file + prover
    lost_device = faults(Dependency.PROVER, Manner.VANISHES_FOR_GOOD)
    other_keys = faults(Dependency.KEY_FILE, Manner.IS_REPLACED, Manner.IS_DISOWNED)

    def hung(some: list[Fault]) -> list[Fault]:
        return [(dependency, manner) for dependency, manner in some if manner is hangs]

    outage = faults(Dependency.SERVICE, fails, hangs, vanishes)
    full_queue = faults(Dependency.SERVICE, fills)
    unwell = faults(Dependency.DATA_DISK, fills, hangs)
    unwell += faults(Dependency.KEY_FILE, vanishes) + faults(Dependency.PROVER, vanishes)
    worker_disk = faults(Dependency.WORKER_DISK, fails, fills, read_only, hangs, vanishes)
    storage = faults(Dependency.STORAGE, fails, read_only, hangs, vanishes)
    storage += faults(Dependency.STORAGE, Manner.STALLS, Manner.LACKS_DESCRIPTORS)
    remote_storage = [fault for fault in storage if fault[1] is not read_only]
    remote_storage += faults(Dependency.STORAGE, Manner.REFUSES, Manner.RESTARTS)
    index = faults(Dependency.INDEX, fails, hangs)

    return [
        *product(service, data_disk, always, winning, window, snap),
        *product(service, keys_and_prover, always, window),
        *product(service, keys_and_prover, [arrives, runs], snap),
        *product(service, keys_and_prover, [runs], winning),
        *product(service, wrong_key, [start, arrives, waits], window),
        *product(service, hung(data_disk + key_disk), [stops], winning, snap),
        *product(service, lost_device, [waits], window),
        *product(service, other_keys, [start], window),
        *product(pair, prover, [arrives, waits, runs], window),
        *product(fleet, database, always, winning, window, snap),
        *product(fleet, data_disk + keys_and_prover, always, window),
        *product(fleet, data_disk + keys_and_prover, [arrives], winning),
        *product(fleet, data_disk + hung(key_disk) + prover, [arrives], snap),
        *product(fleet, wrong_key, [start, arrives, waits], window),
        *product(fleet, hung(database + data_disk + key_disk), [stops], winning, snap),
        *product(fleet, lost_device, [waits], window),
        *product(fleet, other_keys, [start], window),
        *product(lotus, outage + worker_disk, always, snap),
        *product(lotus, unwell, [start, arrives, runs], snap),
        *product(lotus, full_queue, [arrives], snap),
        *product(lotus, faults(Dependency.SERVICE, vanishes), [waits], porep),
        *product(lotus, outage + unwell + remote_storage, always, window),
        *product(lotus, outage + unwell + remote_storage, [arrives], winning),
        *product(lotus, index, [start, arrives], window, winning),
        *product(lotus, full_queue, [arrives], window),
        *product(processor, outage + unwell + storage, always, window),
        *product(processor, outage + unwell + storage, [arrives], winning),
        *product(processor, outage + unwell, [arrives], snap),
        *product(processor, full_queue, [arrives], window, snap),
        *product(processor, faults(Dependency.SERVICE, vanishes), [waits], porep),
        *product(curio, unwell, [arrives, runs], window, snap),
        *product(curio, unwell, [arrives], winning),
    ]
