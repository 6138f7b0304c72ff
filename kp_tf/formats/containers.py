"""Detects truncation in video containers whose demuxer reports it as a normal end of file.

A stream without a declared length that ends exactly between two of its units is a valid file.
"""

from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

EBML_SEGMENT_ID = b"\x18\x53\x80\x67"
# A transport stream's packet size, and the offset of the sync byte in a packet.
TS_PACKET_LAYOUTS, TS_SYNC_BYTE, TS_CHECKED_PACKETS = ((188, 0), (192, 4), (204, 0)), b"G", 3
ASF_DATA_GUID = bytes.fromhex("3626b2758e66cf11a6d900aa0062ce6c")
PS_END_CODE, PS_PACK_CODE = 0xB9, 0xBA
OGG_END_FLAG = 4


def is_container_truncated(file: Path, demuxer: str) -> bool:
    """Returns whether `file` ends inside a unit of the format that FFmpeg names `demuxer`."""
    if demuxer not in CHECKS or not file.is_file():
        return False
    with file.open("rb") as stream:
        return CHECKS[demuxer](stream, file.stat().st_size)


def _read_at(stream: BinaryIO, offset: int, count: int) -> bytes:
    stream.seek(offset)
    return stream.read(count)


def _is_matroska_truncated(stream: BinaryIO, size: int) -> bool:
    offset = 0
    # The leading zero bits of an ID's or a size's first byte count its further bytes.
    while offset < size and (header := _read_at(stream, offset, 16).ljust(16, b"\x80"))[0] >= 0x10:
        id_length = 9 - header[0].bit_length()
        size_length = 9 - header[id_length].bit_length()
        unknown_size = (1 << 7 * size_length) - 1
        element_size = int.from_bytes(header[id_length : id_length + size_length]) & unknown_size
        offset += id_length + size_length
        # The children of an element of unknown size follow its header.
        if element_size != unknown_size:
            offset += element_size
            if header[:id_length] == EBML_SEGMENT_ID:  # Other data may follow the Segment.
                break
    return offset > size


def _is_transport_stream_truncated(stream: BinaryIO, size: int) -> bool:
    return not any(
        all(
            _read_at(stream, size - count * packet_size + sync_offset, 1) == TS_SYNC_BYTE
            for count in range(1, min(TS_CHECKED_PACKETS, size // packet_size) + 1)
        )
        for packet_size, sync_offset in TS_PACKET_LAYOUTS
    )


def _is_program_stream_truncated(stream: BinaryIO, size: int) -> bool:
    offset = 0
    while (header := _read_at(stream, offset, 14).ljust(14, b"\xff")).startswith(b"\0\0\1"):
        if header[3] == PS_END_CODE:
            offset += 4
        elif header[3] == PS_PACK_CODE:  # MPEG-2's header is longer than MPEG-1's.
            offset += 14 + (header[13] & 7) if header[4] >> 6 == 1 else 12
        else:
            offset += 6 + int.from_bytes(header[4:6])
    return offset > size or _read_at(stream, offset, 3) in (b"\0", b"\0\0")


def _is_asf_truncated(stream: BinaryIO, size: int) -> bool:
    header_size = min(int.from_bytes(_read_at(stream, 16, 8), "little"), size)
    data = _read_at(stream, header_size, 24)
    return data[:16] == ASF_DATA_GUID and header_size + int.from_bytes(data[16:], "little") > size


def _is_ogg_truncated(stream: BinaryIO, size: int) -> bool:
    offset, flags = 0, OGG_END_FLAG
    while len(header := _read_at(stream, offset, 27)) == 27 and header.startswith(b"OggS"):
        offset, flags = offset + 27 + header[26] + sum(stream.read(header[26])), header[5]
    return offset > size or not flags & OGG_END_FLAG


def _is_mp4_truncated(stream: BinaryIO, size: int) -> bool:
    offset = 0
    while (header := _read_at(stream, offset, 16))[4:8].isalpha():
        box_size = int.from_bytes(header[:4])
        box_size = int.from_bytes(header[8:]) if box_size == 1 else box_size
        if box_size < 8:  # The box extends to the end of the file.
            return False
        if (offset := offset + box_size) > size:
            return header[4:8] in (b"mdat", b"moof")
    return False


CHECKS: dict[str, Callable[[BinaryIO, int], bool]] = {
    "matroska": _is_matroska_truncated,
    "mpegts": _is_transport_stream_truncated,
    "mpeg": _is_program_stream_truncated,
    "asf": _is_asf_truncated,
    "ogg": _is_ogg_truncated,
    "mov": _is_mp4_truncated,
}
