"""What the stand-ins for providers' software have in common."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field

from rig.assembly import Rig
from rig.faults import Outage
from rig.process import Process


@dataclass
class Answer:
    proof: bytes = b""
    error: str | None = None
    faulty_sectors: list[int] = field(default_factory=list)


@dataclass
class Task:
    # What marks the task's lines in a log.
    mark: str
    # The stand-in's thread sets it.
    answer: Answer | None = None


class Host(ABC):
    """A stand-in for a provider's program, with the proofd process that serves it."""

    process: Process

    def __init__(self, rig: Rig) -> None:
        self.rig, self.kind = rig, rig.case.kind
        self.request = rig.supplies.requests[self.kind]

    @abstractmethod
    def start(self) -> None:
        """Returns once a task can be sent."""

    @abstractmethod
    def send(self, is_bad: bool = False) -> Task:
        """Sends a task of the case's kind."""

    def has_met_trouble(self, task: Task) -> bool:
        return self.process.has_logged(task.mark, "waiting for the service")

    def asks_for_tasks(self) -> bool | None:
        """`None` if the protocol has no way to say."""
        return None


class SectorHost(Host):
    """A host whose proofd process reads sectors for PoSts."""

    # The sector of `send` whose storage a fault may strike.
    exposed_sector: int

    @abstractmethod
    def strike_storage(self) -> Outage:
        """Starts the case's fault."""

    @abstractmethod
    def send_safe_post(self) -> Task:
        """Sends a PoSt whose sectors are all on other storage."""
