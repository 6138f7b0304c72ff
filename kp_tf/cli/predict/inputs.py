"""Expands the command line's paths into input files."""

import logging
import os
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

from kp_tf.errors import UserError
from kp_tf.files import list_files
from kp_tf.formats.box_table import read_boxes
from kp_tf.formats.predictions import InputFile
from kp_tf.images.loading import IMAGE_SUFFIXES, ImageFile
from kp_tf.outputs import OutputGuard
from kp_tf.video import is_video_file

logger = logging.getLogger(__name__)

VIDEO_SUFFIXES = {
    *(".mp4", ".mov", ".qt", ".m4v", ".3gp", ".3g2", ".3gpp", ".f4v", ".mkv", ".webm", ".avi"),
    *(".divx", ".wmv", ".flv", ".mpg", ".mpeg", ".mpe", ".m1v", ".m2v", ".vob", ".mts"),
    *(".m2ts", ".m2t", ".ogv", ".mxf", ".dv", ".y4m", ".ivf", ".nut", ".rm", ".rmvb", ".wtv"),
    *(".h264", ".264", ".h265", ".265", ".hevc", ".mjpeg", ".mjpg"),
}
# Other files have these suffixes too, such as IMM's labels, so the content decides.
AMBIGUOUS_SUFFIXES = {".asf", ".ts", ".mod", ".tod", ".ogg"}
MAX_LISTED_PER_SUFFIX = 3
OUTPUT_TAG = re.compile(r"\.(face|frame)\d+$")


def find_inputs(
    paths: Sequence[Path], box_file: Path | None, output_directories: Sequence[Path], videos: bool
) -> list[InputFile]:
    """Lists `paths` recursively, or else the images in `box_file`. Skips earlier outputs."""
    if not paths and not box_file:
        raise UserError("pass an image, a video, a directory or --boxes")
    box_rows = read_boxes(box_file) if box_file else []
    boxes = defaultdict(list)
    for image, box in box_rows:
        boxes[image.resolve()].append(box)
    listed = [file for path in paths for file in _list_media(path, output_directories, videos)]
    unique_files: dict[Path, Path] = {}
    for file in listed or [image for image, _ in box_rows]:
        unique_files.setdefault(file.parent.resolve() / file.name, file)
    files = list(unique_files.values())
    directories = (path if path.is_dir() else path.parent for path in paths or files)
    root = os.path.commonpath(list(map(os.path.abspath, directories)))
    names = [Path(os.path.abspath(file)).relative_to(root) for file in files]
    counts = Counter(str(path).lower() for name in names for path in (name, name.with_suffix("")))
    inputs = []
    for file, name in zip(files, names, strict=True):
        stem = name.with_suffix("")
        may_collide = counts[str(stem).lower()] > 1 or OUTPUT_TAG.search(stem.name)
        file_boxes = boxes[file.resolve()] if box_file else None
        stem = name if may_collide else stem
        inputs.append(InputFile(file, name, stem, file_boxes, _is_video(file)))
    return inputs


def _list_media(path: Path, output_directories: Sequence[Path], videos: bool) -> list[Path]:
    if not path.is_dir():
        if not videos and _is_video(path):
            raise UserError(f"{path}: this format does not support video; use jsonl, csv or pts")
        return [path]
    files, guard = list_files(path), OutputGuard()
    for directory in map(Path.resolve, output_directories):
        if directory.is_relative_to(path.resolve()):
            root = path / directory.relative_to(path.resolve())
            files = [
                file
                for file in files
                if not (file.is_relative_to(root) and guard.is_unmodified_output(file))
            ]
    suffixes = IMAGE_SUFFIXES | VIDEO_SUFFIXES if videos else IMAGE_SUFFIXES
    is_media = {
        file: file.suffix.lower() in suffixes
        or (videos and file.suffix.lower() in AMBIGUOUS_SUFFIXES and is_video_file(file))
        for file in files
    }
    media_types = "images or videos" if videos else "images"
    skipped = [file for file in files if not is_media[file]]
    if len(skipped) == len(files):
        contents = f", only {_summarize_files(skipped)}" if skipped else ""
        raise UserError(f"{path}: contains no {media_types}{contents}")
    if skipped:
        count = f"{len(skipped)} of {len(files)} files"
        logger.info(f"Skipped {count} that are not {media_types}: {_summarize_files(skipped)}")
    return [file for file in files if is_media[file]]


def _is_video(file: Path) -> bool:
    """Decides by the suffix, or for an unknown suffix by the content."""
    if (suffix := file.suffix.lower()) in VIDEO_SUFFIXES:
        return True
    if suffix in IMAGE_SUFFIXES or not file.is_file():
        return False
    try:
        ImageFile(file).read_size()
    except UserError:
        return is_video_file(file)
    return False


def _summarize_files(files: Sequence[Path]) -> str:
    """Lists a few files per suffix, so that many label files do not hide one RAW image."""
    names_by_suffix = defaultdict(list)
    for file in files:
        names_by_suffix[file.suffix.lower()].append(str(file))
    summaries = []
    for names in names_by_suffix.values():
        omitted_count = len(names) - MAX_LISTED_PER_SUFFIX
        remainder = f" and {omitted_count} more" if omitted_count > 0 else ""
        summaries.append(", ".join(names[:MAX_LISTED_PER_SUFFIX]) + remainder)
    return "; ".join(summaries)
