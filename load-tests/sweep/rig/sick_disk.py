"""Makes a disk sick through `sick_disk.c`, or takes a folder away as an unmount does."""

import ctypes
import mmap
import os
import struct
import subprocess
from enum import IntEnum
from pathlib import Path

CONTROL_BYTES = 16384
# The sickness, the calls that it has struck, and the calls on the sick paths. The paths follow.
COUNTERS = struct.Struct("=III")
AT_FDCWD, RENAME_EXCHANGE = -100, 2


class Sickness(IntEnum):
    SOUND = 0
    FAILING = 1
    FULL = 2
    READ_ONLY = 3
    HUNG = 4
    OUT_OF_DESCRIPTORS = 5


def compile_library(folder: Path) -> Path:
    library, source = folder / "sick_disk.so", Path(__file__).with_suffix(".c")
    flags = ["-shared", "-fPIC", "-O1", "-Wall", "-Wextra"]
    subprocess.run(["cc", *flags, "-o", library, source, "-ldl"], check=True)
    return library


class SickDisk:
    """The controls of the library, in the processes that start with `environment`."""

    def __init__(self, library: Path, control: Path) -> None:
        control.write_bytes(bytes(CONTROL_BYTES))
        with control.open("r+b") as file:
            self.memory = mmap.mmap(file.fileno(), CONTROL_BYTES)
        self.environment = {"LD_PRELOAD": str(library), "SICK_DISK": str(control)}

    def strike(self, sickness: Sickness, *paths: Path) -> None:
        names = b"".join(os.fsencode(path) + b"\0" for path in paths) + b"\0"
        self.memory[COUNTERS.size : COUNTERS.size + len(names)] = names
        self.memory[:4] = struct.pack("=I", sickness)

    def mend(self) -> None:
        self.memory[:4] = struct.pack("=I", Sickness.SOUND)

    def has_struck_a_call(self) -> bool:
        return bool(COUNTERS.unpack_from(self.memory)[1])

    def has_seen_a_call(self) -> bool:
        return bool(COUNTERS.unpack_from(self.memory)[2])


def exchange(one: Path, other: Path) -> None:
    """Swaps two folders in one step. Files that are open in either stay usable."""
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.renameat2(AT_FDCWD, os.fsencode(one), AT_FDCWD, os.fsencode(other), RENAME_EXCHANGE):
        raise OSError(ctypes.get_errno(), f"cannot exchange {one} and {other}")
