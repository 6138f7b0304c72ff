"""Directory listing, size-limited zip archives, file locks and atomic writes.

A temporary path `.unfinished-TOKEN-*` is in use while a process holds `.unfinished-TOKEN.lock`.
The operating system releases the locks of a killed process, which identifies its paths as stale.
"""

import os
import re
import secrets
import shutil
import zipfile
from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import gettempdir

from kp_tf.errors import UserError

TEMPORARY_PREFIX = ".unfinished-"
TOKEN_PATTERN = re.compile(rf"{re.escape(TEMPORARY_PREFIX)}(\w+)")
# Ends the name of a temporary directory that contains a directory during its replacement.
BACKUP_SUFFIX = ".kp_tf-backup"
LOCK_POLL_SECONDS = 0.002
# An archive is rejected if its uncompressed size exceeds both of these.
MAX_UNCOMPRESSED_BYTES, MAX_COMPRESSION_RATIO = 64 * 2**20, 40

# In order of creation.
_temporary_paths: dict[Path, None] = {}


def list_files(directory: Path) -> list[Path]:
    """Lists files recursively in sorted order, except hidden ones such as macOS's `._*`.

    It follows symbolic links, but lists each directory once and prefers the path without links.
    """
    files, visited, queue = [], set(directory.resolve().parents), deque([directory])
    while queue:
        current = queue.popleft()
        if (resolved := current.resolve()) in visited:
            continue
        visited.add(resolved)
        for entry in sorted(current.iterdir()):
            if entry.name.startswith("."):
                continue
            if not entry.is_dir():
                files.append(entry)
            elif entry.is_symlink():
                queue.append(entry)
            else:
                queue.appendleft(entry)
    return sorted(files)


def open_archive(file: Path) -> zipfile.ZipFile:
    """Opens a zip file, or raises `UserError` if its header indicates a decompression bomb."""
    archive = zipfile.ZipFile(file)
    byte_count = sum(member.file_size for member in archive.infolist())
    if byte_count > max(MAX_UNCOMPRESSED_BYTES, MAX_COMPRESSION_RATIO * file.stat().st_size):
        archive.close()
        raise UserError(
            f"{file}: would unpack to {byte_count // 10**6} MB, "
            f"which exceeds the maximum compression ratio of {MAX_COMPRESSION_RATIO}"
        )
    return archive


@contextmanager
def lock_token(directory: Path, token: str, blocking: bool = True) -> Iterator[None]:
    """Holds a lock that excludes other threads and processes, and removes its file on exit.

    Raises:
        TimeoutError: The lock is held elsewhere, and `blocking` is false.
    """
    # Imported on first use, because it would slow down the startup of commands that only read.
    from filelock import FileLock

    file = directory / f"{TEMPORARY_PREFIX}{token}.lock"
    lock = FileLock(file, blocking=blocking, poll_interval=LOCK_POLL_SECONDS)
    with lock, _remove_on_exit(file):
        yield


@contextmanager
def create_temporary_path(file: Path, token: str | None = None) -> Iterator[Path]:
    """Yields an unused hidden path beside `file`, with the same suffix, and removes it on exit.

    Args:
        file: The path whose directory and name to use.
        token: A token that the caller has locked in that directory. The default locks a new one.
    """
    with ExitStack() as stack:
        if token is None:
            file.parent.stat()  # Raises if it is missing, whereas the lock would create it.
            stack.enter_context(lock_token(file.parent, token := secrets.token_hex(4)))
        name = f"{TEMPORARY_PREFIX}{token}-{secrets.token_hex(2)}{file.name[-50:]}"
        yield stack.enter_context(_remove_on_exit(file.with_name(name)))


def create_system_temporary_path(name: str) -> AbstractContextManager[Path]:
    """Like `create_temporary_path` in the system's temporary directory, which it cleans first."""
    remove_stale_paths(directory := Path(gettempdir()))
    return create_temporary_path(directory / name)


def remove_temporary_paths() -> None:
    """Removes all temporary paths in use. For a process that exits without unwinding its stack."""
    for path in reversed(list(_temporary_paths)):
        _remove_path(path)


def remove_stale_paths(directory: Path) -> None:
    """Removes the temporary paths that killed processes left in `directory`."""
    matches = map(TOKEN_PATTERN.match, os.listdir(directory))
    for token in {match[1] for match in matches if match}:
        # The token is in use, or belongs to another user.
        with suppress(TimeoutError, PermissionError), lock_token(directory, token, blocking=False):
            for path in list(directory.glob(f"{TEMPORARY_PREFIX}{token}-*")):
                _remove_path(path)


@contextmanager
def wrap_write_errors(path: Path) -> Iterator[None]:
    """Converts an `OSError` to a `UserError` that names `path` instead of a temporary file."""
    try:
        yield
    except OSError as error:
        raise UserError(f"{path}: can't write this path ({error.strerror or error})") from error


@contextmanager
def write_atomically(
    path: Path, durable: bool = True, is_directory: bool = False
) -> Iterator[Path]:
    """Yields a temporary path, which replaces `path` if the block succeeds.

    Args:
        path: The destination. If it is a symbolic link, the link's target is replaced.
        durable: Whether to `fsync` the files before the rename.
        is_directory: Whether the caller creates a directory, which replaces the entire old one.
    """
    if path.exists() and not (path.is_dir() if is_directory else path.is_file()):
        raise UserError(f"{path}: exists and is not a {'directory' if is_directory else 'file'}")
    target = Path(os.path.realpath(path))
    with wrap_write_errors(path), create_temporary_path(target.with_name(path.name)) as temporary:
        yield temporary
        files = filter(Path.is_file, temporary.rglob("*")) if is_directory else [temporary]
        for file in files if durable else ():
            with file.open("r+b") as stream:
                os.fsync(stream.fileno())
        if target.is_dir():
            _exchange_directories(temporary, target)
        else:
            temporary.replace(target)


def write_text_atomically(file: Path, text: str) -> None:
    with write_atomically(file) as temporary_path:
        temporary_path.write_text(text, "utf-8", "backslashreplace", newline="")


def _exchange_directories(new: Path, target: Path) -> None:
    """If this is interrupted while `target` is missing, the backup's removal restores it."""
    with create_temporary_path(target.with_name(BACKUP_SUFFIX)) as backup:
        backup.mkdir()
        target.rename(backup / target.name)
        new.rename(target)
        # A partially deleted directory must never be restored.
        (backup / target.name).rename(new)


@contextmanager
def _remove_on_exit(path: Path) -> Iterator[Path]:
    _temporary_paths[path] = None
    try:
        yield path
    finally:
        _remove_path(path)
        _temporary_paths.pop(path, None)


def _remove_path(path: Path) -> None:
    if not path.is_dir():
        # Windows removes a lock file only once it is released.
        with suppress(FileNotFoundError, PermissionError):
            path.unlink()
        return
    for original in path.iterdir() if path.name.endswith(BACKUP_SUFFIX) else ():
        if not (target := path.with_name(original.name)).exists():
            original.rename(target)
    shutil.rmtree(path, ignore_errors=True)
