"""The overwrite guard: an output is replaced only if it is unmodified and has the same input."""

import hashlib
import logging
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from threading import RLock, get_ident
from typing import NamedTuple

from kp_tf.errors import UserError
from kp_tf.files import (
    create_temporary_path,
    lock_token,
    remove_stale_paths,
    wrap_write_errors,
    write_atomically,
)
from kp_tf.manifest import MANIFEST_FILE as MANIFEST_FILE
from kp_tf.manifest import Manifest

logger = logging.getLogger(__name__)

MANIFEST_TOKEN = "manifest"
ID_LENGTH = 16

# By thread, so that `reserve` is reentrant across guards.
_reservations: set[tuple[int, Path]] = set()


class Inputs(NamedTuple):
    """The inputs of an output that may have several, such as a table.

    Attributes:
        get_ids: Returns an ID for each input. It is called only when they are needed.
        scope: Identifies where the inputs were listed, such as their directory. With the same
            scope, a result may lack some of the previous inputs, which have since been removed.
    """

    get_ids: Callable[[], Iterable[str]]
    scope: str = ""


class OutputGuard:
    """Writes the outputs of one command. It is safe across threads and processes.

    Args:
        output_type: Part of the checksum, so that an output replaces only one of its own type.
        has_signature: For formats that identify themselves, such as exports and reports: whether
            a path is such an output. It decides only for names that the manifest does not list.
        is_directory: Whether each output is a directory instead of a file.
    """

    def __init__(
        self,
        output_type: str = "",
        has_signature: Callable[[Path], bool] | None = None,
        is_directory: bool = False,
    ) -> None:
        self._output_type, self._has_signature = output_type, has_signature
        self._is_directory = is_directory
        self._manifests: dict[Path, Manifest] = {}
        self._prepared_directories: set[Path] = set()
        self._input_inodes: set[tuple[int, int] | None] = set()
        self._input_ids: dict[Path, str] = {}
        self._lock, self._resolve = RLock(), lru_cache(_resolve)

    def protect_inputs(self, paths: Iterable[Path]) -> None:
        """Forbids replacing or deleting `paths`, under any of their names."""
        self._input_inodes |= set(map(_get_inode, paths)) - {None}

    def identify_input(self, file: Path) -> str:
        """Returns an ID of the file's content and suffix, or "" if it cannot be read twice."""
        if file not in self._input_ids:
            input_id = ""
            with suppress(OSError):
                if file.is_file():
                    input_id = _compute_id(_hash_file(file) + os.fsencode(file.suffix.lower()))
            self._input_ids[file] = input_id
        return self._input_ids[file]

    def is_unmodified_output(self, path: Path) -> bool:
        """Returns whether `path` is an unmodified output of this guard's type."""
        path = self._resolve(path)
        if not (path.is_dir() if self._is_directory else path.is_file()):
            return False
        entries = self._read_manifest(path.parent).entries
        if self._has_signature and compute_checksum(os.fsencode(path.name)) not in entries:
            return self._has_signature(path)
        return bool(entries) and self._hash_output(path, path.name) in entries

    def check_replaceable(self, path: Path) -> None:
        """Raises `UserError` unless `path` is missing, empty or an unmodified output."""
        self._check_not_input(path)
        if self._is_occupied(path) and not self.is_unmodified_output(path):
            raise _create_overwrite_error(path)

    def needs_write(self, file: Path, content: bytes) -> bool:
        """Returns whether `file` differs from `content`, and raises if it may not be replaced.

        Unlike `check_replaceable`, it protects an empty file: deleting its labels is an edit.
        """
        if file.is_file() and _get_size(file) == len(content) and file.read_bytes() == content:
            return False
        self._check_not_input(file)
        if file.exists() and not self.is_unmodified_output(file):
            raise _create_overwrite_error(file)
        return True

    def has_written(self, file: Path, owner: str) -> bool:
        """Returns whether `write_files` wrote `file` for `owner`, even if it was since deleted."""
        return bool(self._get_value(file, f"written for {owner}"))

    @contextmanager
    def reserve(self, path: Path, inputs: Inputs | None = None) -> Iterator[None]:
        """Excludes other runs from `path`, and records its `inputs` if the block replaces it.

        Raises:
            UserError: Another run is writing `path`, or `path` is an input or a result for others.
        """
        if (reservation := (get_ident(), target := self._resolve(path))) in _reservations:
            yield
            return
        self._check_not_input(path)
        with ExitStack() as stack:
            with wrap_write_errors(path):
                self._prepare_directory(target.parent)
                token = _compute_id(os.fsencode(target.name.lower()))
                try:
                    stack.enter_context(lock_token(target.parent, token, blocking=False))
                except TimeoutError:
                    raise UserError(
                        f"{path}: another run is writing to it. Choose another output path."
                    ) from None
                self._check_inputs(path, inputs)
            previous_inode = _get_inode(target)
            _reservations.add(reservation)
            stack.callback(_reservations.remove, reservation)
            yield
            if inputs and _get_inode(target) != previous_inode:
                ids = ",".join(sorted(set(inputs.get_ids()) - {""}))
                with wrap_write_errors(path), self._lock_directories([target.parent]):
                    self._set_value(target, "inputs", ids)
                    self._set_value(target, "scope", inputs.scope)

    @contextmanager
    def write_atomically(self, path: Path, durable: bool = True) -> Iterator[Path]:
        """Like `write_atomically`, but reserves and checks `path`, and records the checksum."""
        self.check_replaceable(path)
        target = self._resolve(path)
        with self.reserve(path), ExitStack() as locks:
            self.check_replaceable(path)  # `reserve` may have restored a directory.
            with write_atomically(path, durable, self._is_directory) as temporary_path:
                yield temporary_path
                checksum = self._hash_output(temporary_path, target.name)
                locks.enter_context(self._lock_directories([target.parent]))
                # The path may have been edited while the block ran.
                self.check_replaceable(path)
                # Both versions are listed before the rename, so a kill may leave either.
                manifest = self._read_manifest(target.parent)
                if self._has_signature:
                    if self.is_unmodified_output(target):
                        manifest.append(self._hash_output(target, target.name))
                    manifest.append(compute_checksum(os.fsencode(target.name)))
                manifest.append(checksum)

    def write_bytes(self, file: Path, content: bytes) -> None:
        """Writes `content` to `file`, unless the file already has that content."""
        self.write_files({file: content}, "")

    def write_files(
        self,
        contents: Mapping[Path, bytes],
        owner: str,
        stale_files: Collection[Path] = (),
        is_label: bool = False,
        before_commit: Callable[[], None] | None = None,
    ) -> None:
        """Writes all files of one input's result, or none.

        Args:
            contents: The content by file, in the order in which to commit them.
            owner: Identifies the input and the type of result, without whitespace.
            stale_files: Other files of the previous result. The unmodified ones are deleted.
            is_label: Whether deleting one of the files is an edit, which is never reverted.
            before_commit: Called under the lock, once all checks have passed.

        Raises:
            UserError: A file was edited, is an input, has another owner or cannot be written.
        """
        if not (files := [*contents, *stale_files]):
            return
        targets = {file: self._resolve(file) for file in files}
        directories = {target.parent for target in targets.values()}
        with wrap_write_errors(files[0]), self._lock_directories(directories), ExitStack() as stack:
            existing = [file for file in files if file.exists()]
            foreign = [file for file in existing if self._has_other_owner(file, owner)]
            changed = [file for file in contents if self.needs_write(file, contents[file])]
            if foreign and contents:
                raise create_other_input_error(foreign[0])
            missing = (file for file in contents if is_label and file not in existing)
            if deleted := [file for file in missing if self.has_written(file, owner)]:
                if len(changed) > len(deleted):
                    raise UserError(
                        f"{deleted[0]}: was deleted, so the other labels of its image were not "
                        "overwritten. Choose another output path."
                    )
                logger.info(f"{deleted[0]}: was deleted, so it was not written again")
                changed = []
            temporary_paths = {}
            for file in changed:
                path = stack.enter_context(create_temporary_path(targets[file], MANIFEST_TOKEN))
                with wrap_write_errors(file):
                    path.write_bytes(contents[file])
                temporary_paths[file] = path
            if before_commit:
                before_commit()
            for file, path in temporary_paths.items():
                checksum = self._hash_output(path, targets[file].name)
                self._read_manifest(path.parent).append(checksum)
            for file in contents:
                self._set_value(file, "inputs", owner)
            for file, path in temporary_paths.items():
                path.replace(targets[file])
            # Recorded after the rename, so that a kill is not mistaken for a deletion.
            for file in contents if is_label else ():
                self._set_value(file, f"written for {owner}", "1")
            for file in (file for file in stale_files if file not in foreign):
                if self.is_unmodified_output(file) and _get_inode(file) not in self._input_inodes:
                    self._set_value(file, f"written for {owner}", "")
                    file.unlink()

    def _has_other_owner(self, file: Path, owner: str) -> bool:
        return self._get_value(file, "inputs") not in ("", owner)

    def _check_inputs(self, path: Path, inputs: Inputs | None) -> None:
        if not (previous := set(self._get_value(path, "inputs").split(",")) - {""}):
            return
        if not (_get_size(path) or any(iterate_entries(path))):
            with self._lock_directories([self._resolve(path).parent]):
                self._set_value(path, "inputs", "")
        elif inputs:
            ids = set(inputs.get_ids())
            has_same_scope = inputs.scope and inputs.scope == self._get_value(path, "scope")
            if not (previous <= ids or (has_same_scope and previous & ids)):
                raise create_other_input_error(path)

    def _check_not_input(self, path: Path) -> None:
        if _get_inode(path) in self._input_inodes:
            raise UserError(
                f"{path}: is an input, so it was not overwritten. Choose another output path."
            )

    def _is_occupied(self, path: Path) -> bool:
        return any(iterate_entries(path)) if self._is_directory else bool(_get_size(path))

    def _hash_output(self, path: Path, name: str) -> bytes:
        parts = [os.fsencode(f"{self._output_type}{name}\0")]
        for entry in sorted(iterate_entries(path)) if self._is_directory else [path]:
            if self._is_directory:
                parts.append(os.fsencode(f"{entry.relative_to(path).as_posix()}\0"))
            if entry.is_file():
                parts.append(_hash_file(entry))
        return compute_checksum(b"".join(parts))

    def _prepare_directory(self, directory: Path) -> None:
        if directory not in self._prepared_directories:
            directory.mkdir(parents=True, exist_ok=True)
            remove_stale_paths(directory)
            self._prepared_directories.add(directory)

    @contextmanager
    def _lock_directories(self, directories: Iterable[Path]) -> Iterator[None]:
        """Makes a check and its write one step. The sorted order prevents a deadlock."""
        with self._lock, ExitStack() as stack:
            for directory in sorted(directories):
                self._prepare_directory(directory)
                stack.enter_context(lock_token(directory, MANIFEST_TOKEN))
            yield

    def _read_manifest(self, directory: Path) -> Manifest:
        with self._lock:
            if not (manifest := self._manifests.get(directory)):
                manifest = self._manifests[directory] = Manifest(directory)
            manifest.read_new_entries()
            return manifest

    def _get_value(self, path: Path, field: str) -> str:
        manifest, key = self._locate_value(path, field)
        return manifest.entries.get(key, b"").decode(errors="replace")

    def _set_value(self, path: Path, field: str, value: str) -> None:
        manifest, key = self._locate_value(path, field)
        if value or key in manifest.entries:
            manifest.append(key, value.encode())

    def _locate_value(self, path: Path, field: str) -> tuple[Manifest, bytes]:
        target = self._resolve(path)
        key = _compute_id(os.fsencode(f"{field}\0{target.name}")).encode()
        return self._read_manifest(target.parent), key


def compute_checksum(content: bytes) -> bytes:
    return hashlib.sha256(content).hexdigest()[:32].encode()


def identify_location(path: Path, output_path: Path) -> str:
    """Returns an ID of `path` that stays the same if it is moved together with `output_path`."""
    location = _resolve(path)
    with suppress(ValueError):  # They are on different drives.
        location = location.relative_to(_resolve(output_path).parent, walk_up=True)
    return _compute_id(os.fsencode(location.as_posix()))


def iterate_entries(directory: Path) -> Iterator[Path]:
    """Yields all files and symbolic links under `directory`, including hidden ones."""
    return (entry for entry in directory.rglob("*") if entry.is_symlink() or not entry.is_dir())


def create_other_input_error(path: Path) -> UserError:
    return UserError(
        f"{path}: is the output for a different input, so it was not overwritten. "
        "Move it or choose another output path."
    )


def _compute_id(content: bytes) -> str:
    return compute_checksum(content)[:ID_LENGTH].decode()


def _hash_file(file: Path) -> bytes:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").digest()


def _resolve(path: Path) -> Path:
    return Path(os.path.realpath(path))


def _get_inode(path: Path) -> tuple[int, int] | None:
    with suppress(OSError, ValueError):
        status = path.stat()
        return status.st_dev, status.st_ino
    return None


def _get_size(file: Path) -> int:
    return file.stat().st_size if file.is_file() else 0


def _create_overwrite_error(path: Path) -> UserError:
    return UserError(
        f"{path}: was changed, or is not a kp_tf output of this type, so it was not overwritten. "
        "Move it or choose another output path."
    )
