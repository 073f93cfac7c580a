"""What the rules say that a service can and cannot do while a case's fault lasts."""

from dataclasses import dataclass

from cases import Case, Dependency, Deployment, Manner, Moment
from samples import Kind


@dataclass(frozen=True)
class Outlook:
    case: Case
    # The kinds whose keys the sick prover had in memory when the fault came.
    loaded: frozenset[Kind]

    @property
    def starts_sick(self) -> bool:
        return self.case.moment is Moment.START and not self.case.has_host

    @property
    def takes_bare_mount_point(self) -> bool:
        """Whether the service has no cause to object to an empty folder in its data disk's place.

        At a start it looks like any new data folder, and a replica keeps no jobs there.
        """
        case = self.case
        has_vanished = (case.dependency, case.manner) == (Dependency.DATA_DISK, Manner.VANISHES)
        return has_vanished and (self.starts_sick or case.deployment is Deployment.FLEET)

    @property
    def shown_fault(self) -> str | None:
        """The dependency that the `faults` of `/status` must name."""
        dependency, manner = self.case.dependency, self.case.manner
        if dependency is Dependency.DATA_DISK and not self.takes_bare_mount_point:
            return "data_disk"
        if dependency in (Dependency.DATABASE, Dependency.LINK):
            return "database"
        is_of_keys = dependency in (Dependency.KEY_DISK, Dependency.KEY_FILE)
        if is_of_keys and manner is Manner.HANGS:
            return "key_disk"
        return "key_disk" if (dependency, manner) == (Dependency.KEY_DISK, Manner.FAILS) else None

    @property
    def store_fault(self) -> str | None:
        """The dependency that keeps jobs from being stored."""
        store = "database" if self.case.deployment is Deployment.FLEET else "data_disk"
        return store if self.shown_fault == store else None

    def is_unloadable(self, kind: Kind) -> bool:
        """Whether the file of a kind's key is out of reach, or plainly damaged."""
        dependency, manner = self.case.dependency, self.case.manner
        if dependency is Dependency.KEY_DISK:
            return manner is not Manner.TURNS_READ_ONLY
        if dependency is Dependency.KEY_FILE and manner is not Manner.GOES_WRONG:
            return kind is self.case.kind
        return False

    def is_in_doubt(self, kind: Kind) -> bool:
        """Whether a sound key may load or not. One file that hangs cannot be told from its disk,
        so other keys load only until the hang is noticed."""
        is_hung = (self.case.dependency, self.case.manner) == (Dependency.KEY_FILE, Manner.HANGS)
        return is_hung and kind is not self.case.kind and kind not in self.loaded

    def has_wrong_key(self, kind: Kind) -> bool:
        fault = self.case.dependency, self.case.manner
        return fault == (Dependency.KEY_FILE, Manner.GOES_WRONG) and kind is self.case.kind

    def obstacles(self, kind: Kind) -> set[str]:
        """What a job may say that it waits for. Nothing if the sick prover can prove it."""
        if self.case.dependency is Dependency.PROVER:
            return {"prover"}
        if self.has_wrong_key(kind):
            # A development key has no digest, so the service cannot tell which is to blame.
            return {"key", "prover"}
        if self.is_in_doubt(kind) or (self.is_unloadable(kind) and kind not in self.loaded):
            return {"key", "key_disk"}
        return set()

    def can_prove(self, kind: Kind) -> bool:
        """Whether a new job of this kind must reach the sick service, and be proved there."""
        if self.case.dependency in (Dependency.SERVICE, Dependency.INDEX):
            return False
        return not self.obstacles(kind) and (kind.is_post or not self.store_fault)
