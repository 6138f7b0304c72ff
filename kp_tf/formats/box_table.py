"""The CSV of `predict --boxes`: `file,left,top,width,height`, with paths relative to the CSV."""

from pathlib import Path

from kp_tf.errors import UserError
from kp_tf.formats.csv_tables import read_columns
from kp_tf.geometry import Box


def read_boxes(file: Path) -> list[tuple[Path, Box]]:
    """Returns each row's image path and box. The images need not exist."""
    table = read_columns(file, ["file", *Box._fields])
    for name, cells in table.columns.items():
        if "" in cells:
            raise UserError(f"{table.locations[cells.index('')]}: missing value for {name}")
    rows = zip(table.columns["file"], table.parse_numbers(Box._fields).tolist(), strict=True)
    return [(file.parent / name.strip().replace("\\", "/"), Box(*box)) for name, box in rows]
