"""What a sample PoSt shows of its 2 KiB sectors: their challenges, and the files of one.

A WinningPoSt's 66 Merkle paths each show eight of the sector's 64 leaves, and between them all. A
PoSt does not bind a replica to a sector's number, so the same files serve for any sector.
"""

import struct
from pathlib import Path

from calls import Json
from samples import vanilla_proofs

ARITY, NODE_BYTES = 8, 32
# A vanilla proof starts with the sector, comm_r, and the counts of openings and paths.
HEAD = struct.Struct("<Q32sQQ")
# A path has a shape, root, leaf and length, and two levels: each a count, siblings and a place.
PATH = struct.Struct("<I32s32sQ" + 2 * f"Q{(ARITY - 1) * NODE_BYTES}sQ")


def challenge_of(proof: bytes) -> tuple[int, bytes, list[int]]:
    """The sector of a PoSt's vanilla proof, its comm_r, and the leaves that the proof opens."""
    number, comm_r, _, count = HEAD.unpack_from(proof)
    paths = PATH.iter_unpack(proof[HEAD.size : HEAD.size + count * PATH.size])
    return number, comm_r, [ARITY * group + place for *_, place, _, _, group in paths]


def write_sector(winning_post: Json, folder: Path) -> Json:
    """Returns damocles's description of the sector, without its number."""
    (proof,) = vanilla_proofs(winning_post)
    _, comm_r, _, count = HEAD.unpack_from(proof)
    end = HEAD.size + count * PATH.size
    groups = {}
    for _, _, leaf, _, _, siblings, place, _, _, group in PATH.iter_unpack(proof[HEAD.size : end]):
        groups[group] = siblings[: place * NODE_BYTES] + leaf + siblings[place * NODE_BYTES :]
    cache, sealed = folder / "cache", folder / "sealed"
    cache.mkdir(parents=True)
    sealed.write_bytes(b"".join(groups[group] for group in range(ARITY)))
    # The proof ends with comm_c and the root. At this size, the tree's file keeps only the root.
    (cache / "p_aux").write_bytes(proof[end:])
    (cache / "sc-02-data-tree-r-last.dat").write_bytes(proof[end + NODE_BYTES :])
    return {"comm_r": list(comm_r), "cache_dir": str(cache), "sealed_file": str(sealed)}
