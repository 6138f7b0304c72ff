"""Keeps the cache within its size limit, without removing a file that a running process uses.

Each process appends the names of the files that it uses to a lease file, on which it holds a lock
until it exits. A file's modification time records its last use.
"""

import math
import os
import re
import secrets
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from filelock import FileLock, Timeout

from kp_tf.errors import UserError
from kp_tf.files import TEMPORARY_PREFIX

LIMIT_VARIABLE, DEFAULT_LIMIT_GB = "KP_TF_CACHE_GB", 20
LEASE_DIRECTORY = "kp_tf_leases"
# The directory may also hold a user's files, which must never be removed.
CACHE_FILE = re.compile(
    rf"(?:{re.escape(TEMPORARY_PREFIX)}\w+-)?"
    r"([0-9a-f]{32}\.(?:crops|npz|fingerprints|pairs|regions|\d+\.gray))"
)

_thread_lock = threading.Lock()


def lease_file(file: Path) -> None:
    """Protects a cache file, which need not exist yet, until this process exits."""
    with _lock_leases(file.parent):
        lease, _, names = _open_lease(file.parent, os.getpid())
        if file.name not in names:
            with lease.open("a") as stream:
                stream.write(f"{file.name}\n")
            names.add(file.name)
    with suppress(FileNotFoundError):
        os.utime(file)


def evict_files(directory: Path) -> None:
    """Removes the least recently used files without a lease, until the cache fits its limit."""
    limit = _get_limit_bytes()
    with _lock_leases(directory):
        leased_names, files = _read_leases(directory), []
        for entry in os.scandir(directory):
            if match := CACHE_FILE.fullmatch(entry.name):
                # Another process may rename its temporary file at any time.
                with suppress(FileNotFoundError):
                    status, is_complete = entry.stat(), match[1] == entry.name
                    files.append((is_complete, status.st_mtime_ns, status.st_size, entry.name))
        byte_count = sum(size for _, _, size, _ in files)
        for is_complete, _, size, name in sorted(files):
            final_name = name.rpartition("-")[2]
            if final_name not in leased_names and (byte_count > limit or not is_complete):
                (directory / name).unlink(missing_ok=True)
                byte_count -= size


def _get_limit_bytes() -> float:
    text = os.environ.get(LIMIT_VARIABLE) or DEFAULT_LIMIT_GB
    gigabytes = math.nan
    with suppress(ValueError):
        gigabytes = float(text)
    if not gigabytes >= 0:
        raise UserError(f"{LIMIT_VARIABLE}={text}: expected a number of gigabytes, such as 50")
    return gigabytes * 10**9


@contextmanager
def _lock_leases(directory: Path) -> Iterator[None]:
    (directory / LEASE_DIRECTORY).mkdir(exist_ok=True)
    with _thread_lock, FileLock(directory / LEASE_DIRECTORY / "all.lock"):
        yield


@cache
def _open_lease(directory: Path, process_id: int) -> tuple[Path, FileLock, set[str]]:
    """Returns this process's lease file, the lock that marks it as live, and the names in it."""
    lease = directory / LEASE_DIRECTORY / f"{process_id}-{secrets.token_hex(4)}.lease"
    lock = FileLock(lease.with_suffix(".lock"), thread_local=False)
    lock.acquire()
    return lease, lock, set()


def _read_leases(directory: Path) -> set[str]:
    """Returns the names that running processes have leased, and removes the other leases."""
    names: set[str] = set()
    for lease in (directory / LEASE_DIRECTORY).glob("*.lease"):
        try:
            with FileLock(lease.with_suffix(".lock"), blocking=False):
                lease.unlink()
            lease.with_suffix(".lock").unlink(missing_ok=True)
        except Timeout:
            names.update(lease.read_text().split())
    return names
