"""The rules that the sweep holds the program to, as a failing case names them."""

from enum import Enum


class Rule(Enum):
    # This also covers a sound job that is refused, or is made twice.
    NO_LOSS = "a job fails only for its own fault, and is never lost"
    SAYS_WHY = "a waiting job says what it waits for, and a metric shows it"
    HANDS_OVER = "a sound prover or replica proves what a sick one cannot"
    # A malformed request is refused at once, and a damaged sector fails whenever a sound job would
    # be proved.
    BAD_INPUT = "a bad input fails without waiting"
    LIVES = "the process goes on, and answers"
    STOPS = "the process stops in time"
    SHOWS = "/readyz, /status and /metrics show a fault"
    RECOVERS = "once a fault is mended, all goes on with no restart"
    # A PoSt gets 30 s while the store is sick, and a drain must end what it can.
    PROVES = "a PoSt needs only a prover and its key, and a loaded key needs no disk"
    # What is called durable outlasts SIGKILL, and sealing gets 503 while it cannot be stored.
    DURABLE = "a job is called durable only if it is stored"
    # A host gets no error and no faulty sector for it, and Lotus gets no offer that cannot be met.
    HOSTS = "a host never hears of a passing fault as a lasting one"
    KEYS = "a stored proof is given again only under the keys that made it"
    STAGING = "the case reaches its moment, and its fault takes effect"


class Breach(Exception):
    def __init__(self, rule: Rule, what: str) -> None:
        super().__init__(f"{rule.name} ({rule.value}): {what}")
        self.rule = rule
