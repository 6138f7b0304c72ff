"""The table of every frame that `predict` read, including those without a face.

It is a separate file, because readers of the other outputs expect points in every row.
"""

import csv
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from kp_tf.formats.points_csv import escape_path
from kp_tf.formats.predictions import Prediction, Writer

COLUMNS = ("file", "frame", "time", "face_count")


@contextmanager
def open_writer(stream: IO[str], file: Path) -> Iterator[Writer]:
    """Writes one row per frame, as CSV or JSON lines according to the suffix of `file`."""
    is_csv, writer = file.suffix.lower() == ".csv", csv.DictWriter(stream, COLUMNS)
    if is_csv:
        writer.writeheader()

    def write(prediction: Prediction) -> None:
        row = prediction.get_location(file.parent) | {"face_count": len(prediction.faces)}
        if is_csv:
            writer.writerow(row | {"file": escape_path(str(row["file"]))})
        else:
            stream.write(json.dumps(row) + "\n")

    yield write
