"""The TFRecord container: length, checksum of the length, payload, checksum of the payload.

TensorFlow's reader cannot seek to a record, and allocates whatever a header claims. This one can be
started at any record, and needs no TensorFlow.
"""

import os
import struct
from collections.abc import Iterator
from typing import IO

import google_crc32c

from bert_recipe import files
from bert_recipe.errors import UserError

MAX_RECORD_BYTES = 16 << 20  # A record of 512 tokens takes under 4 KiB.
HEADER = struct.Struct("<QI")
FOOTER = struct.Struct("<I")
_COMPRESSION_MAGIC = {
    b"\x1f\x8b": "gzip",
    b"\x78\x01": "zlib",
    b"\x78\x9c": "zlib",
    b"\x78\xda": "zlib",
    b"BZh": "bzip2",
    b"\xfd7zXZ": "xz",
    b"\x28\xb5\x2f\xfd": "zstd",
    b"PK\x03\x04": "zip",
}


def _checksum(data: bytes) -> int:
    crc = google_crc32c.value(data)
    return (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF


def frame(payload: bytes) -> bytes:
    """One record as it stands in a file."""
    length = len(payload).to_bytes(8, "little")
    return b"".join((length, FOOTER.pack(_checksum(length)), payload, FOOTER.pack(_checksum(payload))))


def is_header(head: bytes) -> bool:
    """Whether `head` starts with a record's length and that length's checksum."""
    return len(head) >= HEADER.size and HEADER.unpack_from(head)[1] == _checksum(head[:8])


def open_binary(path: str) -> IO[bytes]:
    if files.is_remote(path):
        import tensorflow as tf

        return tf.io.gfile.GFile(path, "rb")
    try:
        return open(path, "rb")
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None


def read_records(path: str | os.PathLike[str], offset: int = 0) -> Iterator[tuple[int, bytes]]:
    """Yields the offset and the verified payload of each record, from the one that starts at `offset`."""
    with open_binary(os.fspath(path)) as file:
        file.seek(offset)
        while header := file.read(HEADER.size):
            if not is_header(header):
                raise _bad_header(path, offset, header)
            length = HEADER.unpack(header)[0]
            if length > MAX_RECORD_BYTES:
                raise _damaged(path, offset, f"claims {length:,} bytes; the limit is {MAX_RECORD_BYTES:,}")
            payload, footer = file.read(length), file.read(FOOTER.size)
            if len(footer) < FOOTER.size:
                raise _damaged(path, offset, "is cut short")
            if FOOTER.unpack(footer)[0] != _checksum(payload):
                raise _damaged(path, offset, "does not match its checksum")
            yield offset, payload
            offset += HEADER.size + length + FOOTER.size


def _bad_header(path: str | os.PathLike[str], offset: int, header: bytes) -> UserError:
    if offset > 0:
        return _damaged(path, offset, "is cut short" if len(header) < HEADER.size else "has a damaged header")
    for magic, name in _COMPRESSION_MAGIC.items():
        if header.startswith(magic):
            return UserError(f"{path} is compressed with {name}. Decompress it, for random access.")
    return UserError(f"{path} is not a TFRecord file, or its start is damaged. Replace it or move it away.")


def _damaged(path: str | os.PathLike[str], offset: int, fault: str) -> UserError:
    return UserError(f"{path} is damaged: the record at byte {offset:,} {fault}. Copy or create it again.")
