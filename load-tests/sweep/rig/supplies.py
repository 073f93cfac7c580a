"""What all the cases share: the program, keys, samples, the library and an empty database."""

import json
import os
import subprocess
from pathlib import Path

from rig import postgres, sick_disk
from rig.process import clean_environment
from samples import Kind, sample


def find_key(program: Path, folder: Path, kind: Kind) -> Path:
    """The `.params` file of a 2 KiB development key, which is generated if it is missing."""
    choice = [f"--kind={kind.value}", "--sector-size=2KiB", f"--params-dir={folder}"]
    listing = subprocess.run(
        [program, "params", "list", "--json", *choice],
        env=clean_environment(),
        capture_output=True,
        check=False,
    )
    files = json.loads(listing.stdout)["files"]
    (path,) = [Path(file["path"]) for file in files if file["role"] == "params"]
    if not path.exists():
        subprocess.run(
            [program, "params", "generate", "--backend=cpu", *choice],
            env=clean_environment(),
            capture_output=True,
            check=True,
        )
    return path.resolve()


class Supplies:
    def __init__(
        self, program: Path, keys: Path, kinds: set[Kind], has_fleets: bool, folder: Path
    ) -> None:
        self.program, self.folder = program, folder
        self.keys = {kind: find_key(program, keys, kind) for kind in kinds}
        self.requests = {kind: sample(program, kind) for kind in Kind}
        self.library = sick_disk.compile_library(folder)
        self.empty_cluster = folder / "empty-cluster"
        if has_fleets:
            postgres.make_cluster(self.empty_cluster)
        # Where workers remember their answers, so that each proof is computed once.
        self.answers = Path(os.environ.get("PROOFD_TEST_ANSWERS", folder / "answers")).resolve()
        # Recorded matrices, which every service's data folder starts with.
        self.matrices = folder / "matrices"
        self.matrices.mkdir()
