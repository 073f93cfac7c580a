"""HTTP calls, which may be left half made."""

import contextlib
import http.client
import json
from dataclasses import dataclass, field
from typing import Any

from waiting import ANSWER_SECONDS

Json = dict[str, Any]
NO_ANSWER = 0


@dataclass
class Reply:
    status: int
    text: str
    headers: dict[str, str] = field(default_factory=dict)

    @property
    def json(self) -> Json:
        """Empty unless the body is a JSON object."""
        return json.loads(self.text) if self.text.startswith("{") else {}

    def __str__(self) -> str:
        return f"{self.status or 'no answer:'} {self.text.strip():.600}"


class Call:
    """A request of which the head and half of the body have been sent."""

    def __init__(
        self,
        port: int,
        request: str,
        body: bytes = b"",
        headers: dict[str, str] | None = None,
        seconds: float = ANSWER_SECONDS,
    ) -> None:
        method, path = request.split()
        self.connection = http.client.HTTPConnection("127.0.0.1", port, timeout=seconds)
        self.rest = body[len(body) // 2 :]
        self.error: OSError | None = None
        headers = {"Content-Length": str(len(body))} | (headers or {})
        try:
            self.connection.request(method, path, body[: len(body) // 2], headers)
        except OSError as error:
            self.error = error

    def finish(self) -> Reply:
        with contextlib.closing(self.connection):
            if self.error:
                return Reply(NO_ANSWER, repr(self.error))
            # A server may answer, and close the connection, before it has the whole body.
            with contextlib.suppress(OSError):
                self.connection.send(self.rest)
            try:
                answer = self.connection.getresponse()
                headers = {name.lower(): value for name, value in answer.getheaders()}
                return Reply(answer.status, answer.read().decode(), headers)
            except (OSError, http.client.HTTPException) as error:
                return Reply(NO_ANSWER, repr(error))
