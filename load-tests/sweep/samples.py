"""The kinds of proof, and their requests."""

import base64
import json
import subprocess
from enum import Enum
from pathlib import Path

from calls import Json
from rig.process import clean_environment


class Kind(Enum):
    POREP = "porep"
    SNAP = "snap"
    WINDOW = "window_post"
    WINNING = "winning_post"

    @property
    def is_post(self) -> bool:
        return self in (Kind.WINDOW, Kind.WINNING)

    @property
    def key_name(self) -> str:
        """As `resident_keys` of `/status` has it."""
        names = {"POREP": "PoRep", "SNAP": "SnapDeals", "WINDOW": "WindowPoSt"}
        return "2KiB " + names.get(self.name, "WinningPoSt")


def sample(program: Path, kind: Kind) -> Json:
    command = [str(program), "sample", f"--kind={kind.value}"]
    request: Json = json.loads(subprocess.check_output(command, env=clean_environment()))
    return request


def spoiled(request: Json) -> Json:
    """The request, well formed but such that it has no proof."""
    if request["kind"] == "porep":
        return request | {"sector_number": int(request["sector_number"]) + 1}
    if request["kind"] == "snap":
        return request | {"comm_r_old": request["comm_r_new"], "comm_r_new": request["comm_r_old"]}
    first, *others = request["vanilla_proofs"]
    damaged = bytearray(base64.b64decode(first))
    # This byte is in a node of the first Merkle path.
    damaged[200] ^= 1
    return request | {"vanilla_proofs": [base64.b64encode(damaged).decode(), *others]}


def vanilla_proofs(request: Json) -> list[bytes]:
    return [base64.b64decode(proof) for proof in request["vanilla_proofs"]]
