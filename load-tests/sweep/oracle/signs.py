"""What /readyz, /status and /metrics must show of a fault, and of its end."""

from collections.abc import Callable

from cases import Dependency
from oracle.outlook import Outlook
from rig.service import Service
from samples import Kind

# Each test, under what it looks for.
Signs = dict[str, Callable[[], object]]


def readiness(service: Service, purpose: Kind | str | None, is_ready: bool) -> Signs:
    query = f"?for={purpose.value if isinstance(purpose, Kind) else purpose}" if purpose else ""
    status = 200 if is_ready else 503
    return {f"/readyz{query} is {status}": lambda: service.readiness(purpose) == status}


def disks_and_database(service: Service, faulty: str | None) -> Signs:
    """That the one dependency has a fault, and no other."""
    expected = [faulty] if faulty else []

    def in_status() -> bool:
        faults = service.status().get("faults")
        return faults is not None and [fault["dependency"] for fault in faults] == expected

    def in_metrics() -> bool:
        return all(
            service.metric("proofd_dependency_faulty", dependency=name) == (name == faulty)
            for name in ("data_disk", "key_disk", "database")
        )

    return {
        f"/status has the faults {expected}": in_status,
        f"proofd_dependency_faulty is 1 for just {expected}": in_metrics,
    }


def key(service: Service, kind: Kind, is_usable: bool) -> Signs:
    def in_status() -> bool:
        keys = service.status().get("keys", [])
        own = [key for key in keys if (key["kind"], key["sector_size"]) == (kind.value, "2KiB")]
        return any("fault" in key and (key["fault"] is None) == is_usable for key in own)

    def in_metrics() -> bool:
        return service.metric("proofd_key_usable", kind=kind.value, sector_size="2KiB") == is_usable

    return {
        f"/status has {'no' if is_usable else 'a'} fault of the {kind.value} key": in_status,
        f"proofd_key_usable is {is_usable:d} for {kind.value}": in_metrics,
    }


def prover(service: Service, is_ready: bool) -> Signs:
    state = "ready" if is_ready else "set_aside"
    return {
        f"/status has the prover as {state}": lambda: service.prover().get("state") == state,
        f"proofd_prover_ready is {is_ready:d}": lambda: (
            service.metric("proofd_prover_ready", prover="0") == is_ready
        ),
    }


def of_fault(service: Service, outlook: Outlook) -> Signs:
    """Each must be seen once, since a sick prover or key is tried again from time to time."""
    case = outlook.case
    signs: Signs = {}
    # A key's disk that has only lost its files may be shown as faulty or not.
    if outlook.shown_fault or case.dependency is not Dependency.KEY_DISK:
        signs |= disks_and_database(service, outlook.shown_fault)
    if outlook.shown_fault or case.dependency is Dependency.PROVER:
        signs |= readiness(service, None, False)
    if case.dependency is Dependency.PROVER:
        signs |= prover(service, False) | readiness(service, "any", False)
    if any(map(outlook.can_prove, case.kinds)):
        signs |= readiness(service, "any", True)
    for kind in case.kinds:
        if not outlook.has_wrong_key(kind) and not outlook.is_in_doubt(kind):
            signs |= readiness(service, kind, outlook.can_prove(kind))
        if outlook.is_unloadable(kind) and not (outlook.shown_fault and kind in outlook.loaded):
            signs |= key(service, kind, False)
    if outlook.store_fault:
        signs |= readiness(service, Kind.SNAP, False)
    return signs


def of_health(service: Service, outlook: Outlook) -> Signs:
    def is_idle() -> bool:
        status = service.status()
        return (status.get("stranded"), status.get("volatile_posts")) == ({}, 0)

    signs = disks_and_database(service, None) | readiness(service, None, True)
    signs |= readiness(service, "any", True) | prover(service, True)
    for kind in outlook.case.kinds:
        signs |= readiness(service, kind, True) | key(service, kind, True)
    return signs | {
        "/status has no stranded job and no volatile PoSt": is_idle,
        "proofd_jobs_stranded is 0": lambda: service.metric("proofd_jobs_stranded") == 0,
        "proofd_posts_volatile is 0": lambda: service.metric("proofd_posts_volatile") == 0,
    }
