"""Resolves `--out` and `--format` to a writer from `kp_tf.formats`."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import IO

from kp_tf.cli.predict import OutputFormat
from kp_tf.errors import UserError
from kp_tf.formats import coco, frame_table, json_lines, label_studio, points_csv, pts, yolo
from kp_tf.formats.predictions import InputFile, OutputSchema, Prediction, Writer
from kp_tf.outputs import Inputs, OutputGuard, compute_checksum, identify_location

# Precedes the suffix of a frame table.
FRAME_TAG = ".frames"
# A suffix defaults to the first format that lists it.
SUFFIXES = {
    OutputFormat.jsonl: (".jsonl",),
    OutputFormat.csv: (".csv",),
    OutputFormat.coco: (".json",),
    OutputFormat.label_studio: (".json",),
    OutputFormat.yolo: (".yaml", ".yml"),
}
STREAM_WRITERS = {
    OutputFormat.jsonl: json_lines.open_writer,
    OutputFormat.csv: points_csv.open_writer,
    OutputFormat.coco: coco.open_writer,
    OutputFormat.label_studio: label_studio.open_writer,
}
# The suffix and content of the label configuration that a labeling tool needs before an import.
TOOL_CONFIGS = {
    OutputFormat.coco: (".skeleton.txt", coco.format_cvat_skeleton),
    OutputFormat.label_studio: (".interface.xml", label_studio.format_interface),
}


class Output:
    """The destination of the labels: `path`, or stdout if None. Validated before any inference."""

    def __init__(self, path: Path | None, format: OutputFormat | None, guard: OutputGuard) -> None:
        self.path, self.format, self.guard = path, _resolve_format(path, format), guard
        self.supports_video = self.format in (
            OutputFormat.jsonl,
            OutputFormat.csv,
            OutputFormat.pts,
        )
        is_yolo = self.format is OutputFormat.yolo
        if path and is_yolo and path.suffix.lower() not in SUFFIXES[self.format]:
            self.path = path / "data.yaml"
        if self.path and self.format is not OutputFormat.pts:
            guard.check_replaceable(self.path)

    def get_copy_directory(self, inputs: Sequence[Path]) -> Path | None:
        """Returns the directory that YOLO output copies images to, unless it contains an input."""
        if not (self.path and self.format is OutputFormat.yolo):
            return None
        root = (self.path.parent / yolo.IMAGE_DIRECTORY).resolve()
        return None if any(path.resolve().is_relative_to(root) for path in inputs) else root

    @contextmanager
    def open_writer(
        self, inputs: Sequence[InputFile], schema: OutputSchema, arguments: Sequence[Path] = ()
    ) -> Iterator[Writer]:
        """Yields the writer. A single-file output is replaced atomically if the block succeeds.

        Args:
            inputs: The images and videos.
            schema: The points to write.
            arguments: The paths that `inputs` were listed from.
        """
        with ExitStack() as stack:
            if not self.path:
                open_stream = partial(STREAM_WRITERS[self.format], sys.stdout, Path(), schema)
                yield _open_lazily(open_stream, stack)
            elif self.format is OutputFormat.yolo:
                yield yolo.create_writer(self.path, schema.layout, inputs, self.guard)
            elif self.format is OutputFormat.pts:
                yield self._open_pts_writer(self.path, inputs, stack)
            else:
                yield self._open_table_writer(self.path, inputs, schema, arguments, stack)

    def _open_table_writer(
        self,
        file: Path,
        inputs: Sequence[InputFile],
        schema: OutputSchema,
        arguments: Sequence[Path],
        stack: ExitStack,
    ) -> Writer:
        frame_file = file.with_suffix(f"{FRAME_TAG}{file.suffix}")
        has_video = any(source.is_video for source in inputs)
        # Without any input, the error should name the missing input instead of the output.
        if any(source.path.exists() for source in inputs):
            locations = {identify_location(path, file) for path in arguments}
            scope = compute_checksum("".join(sorted(locations)).encode()).decode()
            for path in (file, frame_file) if has_video else (file,):
                self.guard.check_replaceable(path)
                stack.enter_context(self.guard.reserve(path, self._identify(inputs, scope)))
        tool_config = {}
        if self.format in TOOL_CONFIGS:
            suffix, format_config = TOOL_CONFIGS[self.format]
            tool_config = {file.with_suffix(suffix): format_config(schema).encode()}
            self.guard.needs_write(*next(iter(tool_config.items())))

        @contextmanager
        def open_table() -> Iterator[Writer]:
            with (
                self._open_text(file) as stream,
                STREAM_WRITERS[self.format](stream, file.parent, schema) as writer,
            ):
                yield writer
            self.guard.write_files(tool_config, "")

        # The frame table is committed last, so that it never lists frames that the table lacks.
        frame_stack, write_faces = stack.enter_context(ExitStack()), _open_lazily(open_table, stack)
        write_frames = _open_lazily(partial(self._open_frame_table, frame_file), frame_stack)

        def write(prediction: Prediction) -> None:
            write_faces(prediction)
            if prediction.source.is_video:
                write_frames(prediction)

        return write

    def _open_pts_writer(
        self, directory: Path, inputs: Sequence[InputFile], stack: ExitStack
    ) -> Writer:
        write_faces, frame_stack = pts.create_writer(directory, inputs, self.guard), ExitStack()
        stack.enter_context(frame_stack)

        @lru_cache(maxsize=1)
        def open_frame_table(path: Path, stem: Path) -> Writer:
            frame_stack.close()
            file = directory / f"{stem}{FRAME_TAG}.csv"
            video = Inputs(lambda: [self.guard.identify_input(path)])
            frame_stack.enter_context(self.guard.reserve(file, video))
            return frame_stack.enter_context(self._open_frame_table(file))

        def write(prediction: Prediction) -> None:
            source = prediction.source
            write_frame = source.is_video and open_frame_table(source.path, source.stem)
            write_faces(prediction)
            if write_frame:
                write_frame(prediction)

        return write

    def _identify(self, inputs: Sequence[InputFile], scope: str) -> Inputs:
        return Inputs(lambda: (self.guard.identify_input(source.path) for source in inputs), scope)

    @contextmanager
    def _open_frame_table(self, file: Path) -> Iterator[Writer]:
        with self._open_text(file) as stream, frame_table.open_writer(stream, file) as writer:
            yield writer

    @contextmanager
    def _open_text(self, file: Path) -> Iterator[IO[str]]:
        with (
            self.guard.write_atomically(file) as temporary_path,
            temporary_path.open(
                "w", encoding="utf-8", errors="surrogateescape", newline=""
            ) as text,
        ):
            yield text


def _open_lazily(
    open_writer: Callable[[], AbstractContextManager[Writer]], stack: ExitStack
) -> Writer:
    """Opens the writer at the first prediction, so the old file survives if all inputs fail."""
    get_writer = cache(lambda: stack.enter_context(open_writer()))
    return lambda prediction: get_writer()(prediction)


def _resolve_format(path: Path | None, requested: OutputFormat | None) -> OutputFormat:
    if not path:
        if requested not in (None, OutputFormat.jsonl, OutputFormat.csv):
            raise UserError(f"--format {requested} needs --out")
        return requested or OutputFormat.jsonl
    candidates = [format for format in SUFFIXES if path.suffix.lower() in SUFFIXES[format]]
    if not candidates and (path.is_dir() or not (path.suffix or path.exists())):
        candidates = [OutputFormat.pts, OutputFormat.yolo]
    if requested and requested not in candidates:
        expected = f"a {SUFFIXES[requested][0]} file" if requested in SUFFIXES else "a directory"
        raise UserError(f"{path}: --format {requested} writes {expected}")
    if not candidates:
        raise UserError(f"{path}: --out takes a .jsonl, .csv, .json or .yaml file, or a directory")
    return requested or candidates[0]
