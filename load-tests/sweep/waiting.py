"""Waiting for a condition, under time limits that allow for a loaded machine."""

import threading
import time
from collections.abc import Callable

# For one answer over HTTP. The service gives a hung disk or database 10 s.
ANSWER_SECONDS = 45
# For a process to start, or to show a fault or its end.
NOTICE_SECONDS = 90
# For a proof, which may need a key's load, and may come after pauses that have doubled.
PROOF_SECONDS = 300
POLL_SECONDS = 0.2

# Set at SIGINT or SIGTERM, so that every case ends and cleans up.
INTERRUPTED = threading.Event()


class Interrupted(Exception):
    pass


def until(test: Callable[[], object], seconds: float) -> bool:
    """Whether `test` comes true in time."""
    deadline = time.monotonic() + seconds
    while True:
        is_last_try = time.monotonic() > deadline
        if test():
            return True
        if is_last_try:
            return False
        if INTERRUPTED.wait(POLL_SECONDS):
            raise Interrupted
