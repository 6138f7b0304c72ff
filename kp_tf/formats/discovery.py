"""Finds the label sets in a directory."""

import json
import logging
import re
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import fnmatch
from pathlib import Path
from typing import Self

from kp_tf.errors import UserError
from kp_tf.files import list_files
from kp_tf.formats.image_search import find_image_for_label
from kp_tf.formats.parsing import read_text
from kp_tf.formats.records import SkippedLabel
from kp_tf.formats.registry import BOX_TABLE, FORMAT_NAMES, FORMATS, Format, detect_format
from kp_tf.formats.splits import infer_split

logger = logging.getLogger(__name__)

# The ibug_* configs select this file, but also accept data without it.
COURSE_LABELS = "labels_ibug_300W_train.xml"
MAX_LISTED_SETS = 8
LABEL_SUFFIXES = {suffix for format in FORMATS for suffix in format.suffixes}
WORD = re.compile("[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
# If files match a key, those that match its value label the same faces again: 300-W's with another
# split, WFLW's as subsets of the test split, and DeepLabCut's before their correction.
REDUNDANT_FILES = {
    "*.pts": "labels_ibug_300w*.xml",
    "list_98pt_rect_attr_*.txt": "list_98pt_test*.txt",
    "collecteddata_*.csv": "machinelabels*.csv",
}


@dataclass(frozen=True)
class LabelSet:
    """Files of one format that form a dataset. `name` is the `data.labels` that selects them.

    `skipped` has the files that seem to belong to the set, but are not read.
    """

    name: str
    format: Format
    files: list[Path]
    skipped: list[SkippedLabel] = field(default_factory=list)

    @classmethod
    def from_file(cls, file: Path) -> Self:
        """An unrecognized file gets the last format with its suffix, whose reader reports why."""
        candidates = [format for format in FORMATS if file.suffix.lower() in format.suffixes]
        if not candidates:
            raise UserError(f"{file}: unsupported label file; expected {FORMAT_NAMES}")
        return cls(file.name, detect_format(file) or candidates[-1], [file])

    def __str__(self) -> str:
        file_count = f", {len(self.files)} files" if len(self.files) > 1 else ""
        # The name is passed to --set, where YAML would parse a leading `*` as an alias.
        name = self.name if self.name[0].isalnum() else f"./{self.name}"
        return f"'{name}' ({self.format.name}{file_count})"

    def may_be_subset(self, other: LabelSet) -> bool:
        """Returns whether this may be `other`'s boxes, or a subset like `test_blur` of `test`."""
        if self.format is BOX_TABLE:
            return other.format is not BOX_TABLE
        stems = tuple(file.stem for file in other.files if infer_split(file.stem))
        return self.format is other.format and all(
            file.stem.startswith(stems) and file.stem not in stems for file in self.files
        )


def find_label_sets(directory: Path, selector: str | None) -> list[LabelSet]:
    """Returns all label sets, or those that `selector` names: a file, subdirectory or glob."""
    if selector and (directory / selector).is_file():
        return [LabelSet.from_file(directory / selector)]
    if selector == COURSE_LABELS:
        logger.warning(f"{directory} has no {selector}; reading its other labels")
        selector = None
    files = list_files(directory)
    label_sets = _group_files(directory, files)
    if not selector:
        # A single unrecognized table is probably the labels. Its reader reports the error.
        tables = [file for file in files if file.parent == directory and _is_table(file)]
        return label_sets or ([LabelSet.from_file(tables[0])] if len(tables) == 1 else [])

    selector = selector.removeprefix("./")
    globs = selector.lower(), f"{selector.lower().rstrip('/')}/*"
    paths = {file: file.relative_to(directory).as_posix().lower() for file in files}
    matches = [file for file in files if any(fnmatch(paths[file], glob) for glob in globs)]
    named = [label_set for label_set in label_sets if label_set.name == selector]
    if selected := named or _group_files(directory, matches):
        return selected
    available = f"; available: {summarize_label_sets(label_sets)}" if label_sets else ""
    raise UserError(f"{directory}: no labels match data.labels='{selector}'{available}")


def summarize_label_sets(label_sets: list[LabelSet]) -> str:
    ellipsis = ", ..." if len(label_sets) > MAX_LISTED_SETS else ""
    return ", ".join(map(str, label_sets[:MAX_LISTED_SETS])) + ellipsis


def _group_files(directory: Path, files: list[Path]) -> list[LabelSet]:
    """Groups label files by format. Paths that differ only in split names form one set."""
    skipped = []
    for primary, redundant in REDUNDANT_FILES.items():
        if any(fnmatch(file.name.lower(), primary) for file in files):
            copies = [file for file in files if fnmatch(file.name.lower(), redundant)]
            skipped += [SkippedLabel(str(file), f"superseded by {primary}", 0) for file in copies]
            files = [file for file in files if file not in copies] if copies else files
    groups: dict[tuple[Format, str], list[Path]] = defaultdict(list)
    unrecognized = []
    for file in files:
        if file.suffix.lower() not in LABEL_SUFFIXES or _is_extracted_zip(file):
            continue
        if format := detect_format(file):
            groups[format, _get_glob(file, directory, format)].append(file)
        else:
            unrecognized.append(file)
    label_sets = []
    for (format, glob), members in groups.items():
        others = [file for file in unrecognized if _get_glob(file, directory, format) == glob]
        # As members, damaged files are reported by the format's reader.
        damaged = {file for file in others if _is_damaged(file, format)}
        reason = f"has no points in the format of {members[0].name}"
        unused = [SkippedLabel(str(file), reason, 0) for file in others if file not in damaged]
        members = sorted([*members, *damaged])
        is_single = len(members) == 1 and not format.per_image
        name = members[0].relative_to(directory).as_posix() if is_single else glob
        label_sets.append(LabelSet(name, format, members, [*skipped, *unused]))
    return label_sets


def _get_glob(file: Path, directory: Path, format: Format) -> str:
    if format.per_image:
        return f"*{file.suffix.lower()}"
    path = file.relative_to(directory).as_posix()
    return WORD.sub(lambda word: "*" if infer_split(word[0]) else word[0], path)


def _is_damaged(file: Path, format: Format) -> bool:
    """Returns whether a JSON file is empty or truncated, and is named like a member of its set."""
    if file.suffix.lower() != ".json":
        return False
    with suppress(ValueError, RecursionError):
        json.loads(read_text(file))
        return False
    with suppress(UserError):
        return not format.per_image or bool(find_image_for_label(file))
    return '"shapes"' in read_text(file)


def _is_table(file: Path) -> bool:
    return file.suffix.lower() in (".csv", ".tsv", ".xml") or file.match("training*.zip")


def _is_extracted_zip(file: Path) -> bool:
    return file.suffix.lower() == ".zip" and file.with_suffix("").with_suffix(".csv").is_file()
