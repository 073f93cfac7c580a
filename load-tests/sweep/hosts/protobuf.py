"""As much of Protocol Buffers' wire format as one call to `Prove` needs."""

import io
from collections.abc import Iterable

VARINT, BYTES = 0, 2


def varint(number: int) -> bytes:
    if number < 0x80:
        return bytes([number])
    return bytes([number & 0x7F | 0x80]) + varint(number >> 7)


def encode(fields: Iterable[tuple[int, int | bytes]]) -> bytes:
    return b"".join(
        varint(tag << 3 | VARINT) + varint(value)
        if isinstance(value, int)
        else varint(tag << 3 | BYTES) + varint(len(value)) + value
        for tag, value in fields
    )


def strings(message: bytes) -> dict[int, bytes]:
    """The fields of bytes, of text and of messages, by their tags."""
    stream, found = io.BytesIO(message), {}

    def number() -> int:
        (byte,) = stream.read(1)
        return byte if byte < 0x80 else byte & 0x7F | number() << 7

    while stream.tell() < len(message):
        key, value = number(), number()
        if key & 7 == BYTES:
            found[key >> 3] = stream.read(value)
    return found
