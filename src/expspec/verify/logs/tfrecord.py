"""The binary layers of a TensorBoard event file: TFRecord framing, and the wire format of protocol buffers.

TensorBoard's own reader would add gRPC and protobuf to the slim install, and most of a second to start-up.
"""

import struct
from collections.abc import Iterator
from functools import cache, lru_cache
from typing import BinaryIO

HEADER_BYTES = 12
_CASTAGNOLI = 0x82F63B78
_CRC_MASK = 0xA282EAD8
_VARINT, _LENGTH_PREFIXED = 0, 2
_FIXED_WIDTHS = {1: 8, 5: 4}
# Larger records hold images, audio or graphs.
_LARGEST_RECORD = 2**20


class DamagedRecord(Exception):
    """The length of a record is wrong, so nothing after it can be found."""


def records(file: BinaryIO) -> Iterator[tuple[bytes, int]]:
    """Each record and its stored checksum. An incomplete last record, as a crash leaves it, ends the file."""
    while len(header := file.read(HEADER_BYTES)) == HEADER_BYTES:
        if (length := record_length(header)) is None:
            raise DamagedRecord(file.tell() - HEADER_BYTES)
        if length > _LARGEST_RECORD:
            file.seek(length + 4, 1)
        elif len(body := file.read(length + 4)) == length + 4:
            yield body[:length], int.from_bytes(body[length:], "little")


@lru_cache(maxsize=4096)
def record_length(header: bytes) -> int | None:
    """The length in a record's header, or None if these bytes are not a header."""
    if len(header) != HEADER_BYTES:
        return None
    length, stored = struct.unpack("<QI", header)
    return int(length) if length < 2**32 and checksum(header[:8]) == stored else None


def checksum(data: bytes) -> int:
    """TFRecord's masked CRC-32C."""
    table, crc = _crc_table(), 0xFFFFFFFF
    for byte in data:
        crc = table[(crc ^ byte) & 0xFF] ^ (crc >> 8)
    crc ^= 0xFFFFFFFF
    return (((crc >> 15) | (crc << 17)) + _CRC_MASK) & 0xFFFFFFFF


@cache
def _crc_table() -> list[int]:
    table = []
    for value in range(256):
        for _ in range(8):
            value = (value >> 1) ^ (_CASTAGNOLI if value & 1 else 0)
        table.append(value)
    return table


def fields(message: bytes) -> Iterator[tuple[int, int | bytes]]:
    """The number and the raw value of each field of a protobuf message. Raises `ValueError` if it is malformed."""
    position = 0
    while position < len(message):
        key, position = _varint(message, position)
        if key & 7 == _VARINT:
            value, position = _varint(message, position)
            yield key >> 3, value
            continue
        if key & 7 == _LENGTH_PREFIXED:
            size, position = _varint(message, position)
        else:
            size = _FIXED_WIDTHS.get(key & 7, len(message))
        if position + size > len(message):
            raise ValueError("a field runs past the end of its message")
        yield key >> 3, message[position : position + size]
        position += size


def _varint(message: bytes, position: int) -> tuple[int, int]:
    value = 0
    for index, byte in enumerate(message[position : position + 10]):
        value |= (byte & 0x7F) << (7 * index)
        if byte < 0x80:
            return value, position + index + 1
    raise ValueError("a number has no end")
