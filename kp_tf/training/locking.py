"""Selects and locks a run's directory, so that a run never overwrites another."""

import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from pydantic import ValidationError

from kp_tf.config.loading import serialize_config
from kp_tf.config.metadata import BUNDLED_DIRECTORY, MODEL_FILE, find_model_file
from kp_tf.config.run_directory import (
    CONFIG_FILE,
    IDENTITY_FILE,
    LOCK_FILE,
    RESUME_DIRECTORY,
    STATE_FILE,
)
from kp_tf.config.schema import Config
from kp_tf.config.section import Section
from kp_tf.errors import UserError
from kp_tf.files import TEMPORARY_PREFIX, write_text_atomically
from kp_tf.training.identity import RunIdentity

RUNS_DIRECTORY = Path("runs")
MODEL_KEYS = {"start_from", "model"}
PATH_KEYS = {"path", "backgrounds", *MODEL_KEYS}


def get_default_directory(config: str | Path, resume: bool) -> Path:
    """Returns the first unused of `runs/NAME`, `runs/NAME-2`, ...; to resume, the last used."""
    name = Path(config).stem
    pattern = re.compile(rf"{re.escape(name)}(?:-(\d+))?")
    matches = (pattern.fullmatch(directory.name) for directory in RUNS_DIRECTORY.glob("*"))
    used = {int(match[1] or 1) for match in matches if match}
    number = max(used) if resume and used else next(n for n in count(1) if n not in used)
    return RUNS_DIRECTORY / (name if number == 1 else f"{name}-{number}")


def check_available(directory: Path, resume: bool) -> None:
    """Raises a UserError unless `directory` is empty, a run to resume, or one that never began."""
    if not directory.exists() or (resume and (directory / CONFIG_FILE).is_file()):
        return
    allowed = {directory / path for path in (RESUME_DIRECTORY, LOCK_FILE, IDENTITY_FILE)}
    paths = (path for path in directory.rglob("*") if not path.name.startswith(TEMPORARY_PREFIX))
    if directory.is_file() or not allowed.issuperset(paths):
        action = "Add --resume, or pass" if (directory / RESUME_DIRECTORY).is_dir() else "Pass"
        raise UserError(f"Output directory {directory} is not empty. {action} a different --out.")


def read_identity(directory: Path) -> RunIdentity:
    try:
        return RunIdentity.model_validate_json((directory / IDENTITY_FILE).read_bytes())
    except ValidationError as error:
        raise UserError(f"{directory / IDENTITY_FILE}: is damaged") from error


def check_unchanged(directory: Path, saved: RunIdentity, current: RunIdentity) -> None:
    if difference := saved.find_difference(current):
        raise UserError(f"{directory}: cannot resume, because {difference}")


@contextmanager
def lock_run_directory(
    directory: Path, config: Config, identity: RunIdentity, resume: bool
) -> Iterator[None]:
    """Locks `directory` and writes the config. On success, removes the state for resuming."""
    check_available(directory, resume)
    (directory / RESUME_DIRECTORY).mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(directory / LOCK_FILE).acquire(timeout=0)
    except Timeout:
        raise UserError(
            f"{directory}: another run is writing to it. Pass a different --out."
        ) from None
    with lock:
        check_available(directory, resume)
        if (directory / CONFIG_FILE).exists():
            _check_resumable(directory, identity)
        else:
            write_text_atomically(directory / IDENTITY_FILE, identity.model_dump_json())
        for temporary_path in directory.rglob(f"{TEMPORARY_PREFIX}*"):
            if temporary_path.is_file():
                temporary_path.unlink()
        write_text_atomically(
            directory / CONFIG_FILE, serialize_config(_make_paths_absolute(config))
        )
        yield
        (directory / STATE_FILE).unlink()
    shutil.rmtree(directory / RESUME_DIRECTORY, ignore_errors=True)


def _check_resumable(directory: Path, identity: RunIdentity) -> None:
    if (directory / MODEL_FILE).exists() and not (directory / STATE_FILE).exists():
        raise UserError(f"{directory}: has no {STATE_FILE} to resume from. Pass a different --out.")
    check_unchanged(directory, read_identity(directory), identity)


def _make_paths_absolute(section: Any) -> Any:
    """Returns a config that means the same from any working directory."""
    if isinstance(section, list):
        return list(map(_make_paths_absolute, section))
    if not isinstance(section, Section):
        return section
    values = {key: _make_paths_absolute(value) for key, value in section}
    for key in PATH_KEYS & values.keys():
        path = values[key]
        if not isinstance(path, str) or not Path(path).exists():
            continue
        if key not in MODEL_KEYS or find_model_file(path).parent != BUNDLED_DIRECTORY:
            values[key] = str(Path(path).absolute())
    return section.model_copy(update=values)
