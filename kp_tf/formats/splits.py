"""Recognizes the split that a file name, directory name, table column or YOLO key marks."""

import logging
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import lru_cache
from pathlib import Path

from kp_tf.errors import UserError
from kp_tf.formats.csv_tables import Table
from kp_tf.formats.parsing import map_entries
from kp_tf.formats.records import FaceRecord, Split

logger = logging.getLogger(__name__)

SPLIT_ALIASES: dict[str, Split] = {
    **dict.fromkeys(("train", "training", "trainset", "trainval"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "testset", "holdout", "heldout"), "test"),
    **dict.fromkeys(("eval", "evaluation"), "test"),
}
# Words that accompany a split without changing its meaning, as in `test_faces` or `PublicTest`.
GENERIC_NOUN = (
    "(?:(?:sub|data)?set|data|split|image|img|photo|pic|picture|face|frame|file|sample|label"
    "|annotation|landmark|keypoint)s?"
)
GENERIC_WORD = re.compile(f"{GENERIC_NOUN}|public|private|final|is|in|for|v")
SPLIT_WORD = re.compile(f"({'|'.join(SPLIT_ALIASES)})(?:{GENERIC_NOUN})?")
SPLIT_COLUMN = re.compile(r"(.*_|data)?split|partition")
# These columns hold splits if any cell names one. Any other column does if all of its cells do.
POSSIBLE_SPLIT_COLUMNS = ("set", "subset", "dataset", "usage", "phase", "stage", "fold", "mode")
BOOLEANS = {
    **dict.fromkeys(("1", "1.0", "true", "yes", "y", "x"), True),
    **dict.fromkeys(("0", "0.0", "false", "no", "n", ""), False),
}


def infer_split(name: str, strict: bool = False) -> Split | None:
    """Returns the last split that is a word of `name`, as in `keypoints_val2017`.

    With `strict`, all other words must be generic: `testFaces` is a split, `Val_Kilmer` is not.
    """
    splits, other_words = _parse_name(name)
    if strict and (other_words or len(set(splits)) > 1):
        return None
    return splits[-1] if splits else None


def infer_directory_splits(directories: Iterable[str], root: Path) -> dict[str, Split | None]:
    """Returns each directory's split, from its innermost part below `root` that names one."""
    parts = {name: Path(os.path.relpath(name or root, root)).parts for name in set(directories)}
    siblings = defaultdict(set)
    for path in parts.values():
        for depth, name in enumerate(path):
            if infer_split(name):
                siblings[path[:depth]].add(name)

    def infer_path_split(path: tuple[str, ...]) -> Split | None:
        depths = reversed(range(len(path)))
        splits = (_infer_sibling_split(path[depth], siblings[path[:depth]]) for depth in depths)
        return next(filter(None, splits), None)

    return {name: infer_path_split(path) for name, path in parts.items()}


def assign_splits(faces: Sequence[FaceRecord], root: Path, split: Split | None = None) -> None:
    """Sets each face's split to `split`, or else to that of its image's directory."""
    directories = [os.path.dirname(face.image.name) for face in faces]
    splits = infer_directory_splits(() if split else directories, root)
    for face, directory in zip(faces, directories, strict=True):
        face.split = split or splits[directory] or face.split
    unmarked = {
        name for name, face in zip(directories, faces, strict=True) if face.split == "train"
    }
    for name in sorted(name for name in unmarked if not (split or splits[name])):
        if any(
            infer_split(part) == "test" for part in Path(os.path.relpath(name or root, root)).parts
        ):
            logger.warning(f"{name}: is used for training; name a test split's directory `test`")
            break


def read_split_column(table: Table, excluded: Iterable[str]) -> list[Split | None]:
    """Returns each row's split, from a column of split names or from flags such as `is_test`."""
    excluded = set(excluded)
    names = [name for name in table.columns if name not in excluded]
    for name in sorted(names, key=lambda name: not SPLIT_COLUMN.fullmatch(name)):
        cells = [cell.strip() for cell in table.columns[name]]
        marks = (infer_split(cell, strict=True) for cell in set(cells) - {""})
        quantifier = any if name in POSSIBLE_SPLIT_COLUMNS else all
        # A quality column may call every row "valid".
        is_marked = quantifier(marks) and (
            quantifier is any or set(map(str.lower, cells)) - {"valid", ""}
        )
        if any(cells) and (SPLIT_COLUMN.fullmatch(name) or is_marked):
            rows = zip(table.locations, [name] * len(cells), cells, strict=True)
            return map_entries(_parse_split_cell, rows)
    return _read_split_flags(table, names)


def _parse_split_cell(location: str, column: str, cell: str) -> Split | None:
    if not (split := infer_split(cell, strict=True)) and cell:
        raise UserError(f"{location}: {column} is '{cell[:40]}', not train, validation or test")
    return split


def _read_split_flags(table: Table, names: list[str]) -> list[Split | None]:
    """A row that no flag selects is a test row if there is a flag for training."""
    flags = {}
    for name in names:
        # `valid` and `is_valid` usually flag a usable row.
        title = table.titles.get(name, name)
        if (split := infer_split(title, strict=True)) and not name.endswith("valid"):
            values = [BOOLEANS.get(cell.strip().lower()) for cell in table.columns[name]]
            if None not in values:
                flags[split] = values
    default: Split | None = "test" if "train" in flags else None
    order: tuple[Split, ...] = ("test", "validation", "train")
    return [
        next((split for split in order if split in flags and flags[split][row]), default)
        for row in range(len(table.locations))
    ]


def _infer_sibling_split(name: str, siblings: Iterable[str]) -> Split | None:
    """A name with other words marks a split only beside a counterpart of another split.

    `lab_test` has the counterparts `lab_train` and `train`, and `test_wild` also `train_lab`.
    """
    splits, words = _parse_name(name)
    if len(set(splits)) != 1:
        return None
    counterparts = (
        sibling
        for sibling in siblings
        if infer_split(sibling) != splits[0]
        and (
            _parse_name(sibling)[1] in (words, ())
            or (sibling.lower().startswith("train") and SPLIT_WORD.match(name.lower()))
        )
    )
    return splits[0] if not words or any(counterparts) else None


@lru_cache(maxsize=4096)
def _parse_name(name: str) -> tuple[tuple[Split, ...], tuple[str, ...]]:
    """Returns the splits among the words of `name`, and its other words that are not generic."""
    text = re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower()
    text = re.sub(r"(hold|held|train)[ _+-]*(out|val)(?![a-z])", r"\1\2", text)
    text = re.sub(r"(?<![a-z])(non?|not|without)[ _-]+", r"\1", text)
    matches = [(word, SPLIT_WORD.fullmatch(word)) for word in re.findall(r"[^\W\d_]+", text)]
    return (
        tuple(SPLIT_ALIASES[match[1]] for _, match in matches if match),
        tuple(word for word, match in matches if not (match or GENERIC_WORD.fullmatch(word))),
    )
