"""Renders a report as a self-contained HTML file."""

import base64
import io
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from jinja2 import Environment
from matplotlib.figure import Figure
from PIL import Image

from kp_tf.outputs import OutputGuard, compute_checksum

if TYPE_CHECKING:
    from kp_tf.report.verdict import Verdict

TEMPLATE_FILE = Path(__file__).with_name("page.html")
# A report ends with its checksum, which identifies it if it is moved away from its manifest.
SIGNATURE_PATTERN = re.compile(rb"\n<!-- kp_tf report (\w+) -->\s*\Z")


class Section(NamedTuple):
    """A section of a page. The first row of `table` is its header; `tiles` have captions."""

    title: str
    text: str
    images: Sequence[Figure | Image.Image] = ()
    table: Sequence[Sequence[object]] = ()
    tiles: Sequence[tuple[Image.Image, str]] = ()


def write_page(
    file: Path,
    title: str,
    sections: Sequence[Section],
    summary: Sequence[str],
    verdict: Verdict | None = None,
) -> None:
    with OutputGuard("report", _has_valid_signature).write_atomically(file) as temporary_path:
        environment = Environment(autoescape=True, trim_blocks=True)
        functions = {"to_data_url": _to_data_url, "is_plot": lambda item: isinstance(item, Figure)}
        template = environment.from_string(TEMPLATE_FILE.read_text(), functions)
        page = template.render(title=title, summary=summary, sections=sections, verdict=verdict)
        body = page.encode(errors="backslashreplace")
        temporary_path.write_bytes(body + b"\n<!-- kp_tf report %s -->\n" % compute_checksum(body))


def _has_valid_signature(file: Path) -> bool:
    match = SIGNATURE_PATTERN.search(content := file.read_bytes())
    return match is not None and match[1] == compute_checksum(content[: match.start()])


def _to_data_url(image: Figure | Image.Image) -> str:
    buffer = io.BytesIO()
    if isinstance(image, Figure):
        image.savefig(buffer, format="png")
    else:
        image.save(buffer, "PNG", compress_level=3)
    return f"data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}"
