"""The hidden, append-only file in which `OutputGuard` records a directory's outputs.

It has no paths, so it stays valid when the directory moves. Whitespace separates its entries:

- A checksum of an output's type, name and content, for every version written.
- `KEY=VALUE;`, of which the last counts: the inputs of a name, or that a label was written.
"""

from pathlib import Path

MANIFEST_FILE = ".kp_tf-outputs"


class Manifest:
    """A directory's entries. `entries` maps a checksum to b"" and a key to its value."""

    def __init__(self, directory: Path) -> None:
        self.file, self._offset, self._size = directory / MANIFEST_FILE, 0, 0
        self.entries: dict[bytes, bytes] = {}

    def read_new_entries(self) -> None:
        if self.file.is_file() and self.file.stat().st_size > self._size:
            with self.file.open("rb") as stream:
                stream.seek(self._offset)
                content = stream.read()
            self._size = self._offset + len(content)
            # The last entry is read again next time, in case it is still being appended.
            self._offset += max(content.rfind(b"\n"), 0)
            for entry in content.split():
                key, separator, value = entry.partition(b"=")
                if not separator or value.endswith(b";"):  # A full disk may have truncated it.
                    self.entries[key] = value[:-1]

    def append(self, key: bytes, value: bytes | None = None) -> None:
        """The caller holds the directory's lock."""
        if self.entries.get(key) != (value or b""):
            with self.file.open("ab") as stream:
                stream.write(b"\n" + key if value is None else b"\n%s=%s;" % (key, value))
            self.entries[key] = value or b""
