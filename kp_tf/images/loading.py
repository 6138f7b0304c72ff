"""Decodes files and arrays into uint8 images, with their EXIF orientation applied."""

import io
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from itertools import count
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from kp_tf.errors import UserError

ImageSource = str | os.PathLike[str] | bytes | bytearray | memoryview | np.ndarray | Image.Image
# Receives a message that names the truncated file.
TruncationHandler = Callable[[str], object]

IMAGE_SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp"),
    *(".pgm", ".ppm", ".heic", ".heif", ".hif", ".avif", ".jp2"),
}
# An allowlist, because Pillow decodes some other formats with external programs.
PILLOW_FORMATS = ("JPEG", "PNG", "BMP", "PPM", "GIF", "TIFF", "WEBP", "AVIF", "JPEG2000")
MAX_PIXELS = 120_000_000
# Larger images default to grayscale, which a JPEG decodes in a quarter of the memory.
LARGE_IMAGE_PIXELS = 8_000_000
JPEG_END_MARKER = b"\xff\xd9"
# High-bit-depth values are rescaled between these percentiles if those span fewer 8-bit levels.
STRETCH_PERCENTILES, MIN_LEVEL_COUNT = (0.1, 99.9), 100
# Gaps between used values are capped at this multiple of the median gap, if that at least halves
# the range. This removes the empty range next to a glint or a border, whatever its area.
MAX_GAP_RATIO = 8
# The TIFF tag NewSubfileType, and its bits for a thumbnail and for a transparency mask.
SUBFILE_TAG, AUXILIARY_BITS = 254, 0b101


@dataclass(frozen=True)
class ImageFile:
    """An image file that is read lazily."""

    path: Path

    @property
    def name(self) -> str:
        return str(self.path)

    def read_bytes(self) -> bytes:
        return self.path.read_bytes()

    def _get_source(self) -> Path | io.BytesIO:
        return self.path

    def read_size(self) -> tuple[int, int]:
        """Returns the width and height after EXIF orientation, without decoding."""
        with self._open(self.path) as image:
            # Pillow already applies the orientation to a TIFF's size.
            is_transposed = _get_orientation(image) >= 5 and image.format != "TIFF"
            return (image.height, image.width) if is_transposed else image.size

    def read_orientation(self) -> int:
        """Returns the EXIF orientation, from 1 (upright) to 8."""
        with self._open(self.path) as image:
            return _get_orientation(image)

    def decode(
        self, mode: str | None = "L", on_truncated: TruncationHandler | None = None
    ) -> np.ndarray:
        """Returns (height, width) for "L", (height, width, 3) for "RGB", and either for None.

        A truncated JPEG raises `UserError`, unless `on_truncated` is provided. That is then
        called, and the missing pixels are gray.
        """
        try:
            return self._decode(self._get_source(), mode)
        except UserError as error:
            if not (on_truncated and "truncated" in str(error.__cause__)):
                raise
        # With the end marker appended, the decoder fills in the missing blocks.
        pixels = self._decode(io.BytesIO(self.read_bytes() + JPEG_END_MARKER), mode)
        on_truncated(f"{self.name}: is truncated; the missing pixels are gray")
        return pixels

    def decode_pages(
        self, mode: str | None = "L", on_truncated: TruncationHandler | None = None
    ) -> Iterator[np.ndarray]:
        """Yields each page of a TIFF, or the one image of any other file. See `decode`."""
        yield self.decode(mode, on_truncated)
        with self._open(self._get_source()) as image:
            for page in count(1) if image.format == "TIFF" else ():
                try:
                    image.seek(page)
                except EOFError:
                    return
                self._check_size(image)
                if not image.getexif().get(SUBFILE_TAG, 0) & AUXILIARY_BITS:
                    yield _to_array(ImageOps.exif_transpose(image), mode)

    def _check_size(self, image: Image.Image) -> None:
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError

    def _decode(self, source: Path | io.BytesIO, mode: str | None) -> np.ndarray:
        with self._open(source) as image:
            if image.width * image.height > LARGE_IMAGE_PIXELS:
                mode = mode or "L"
                image.draft(mode, image.size)
            ImageOps.exif_transpose(image, in_place=True)
            return _to_array(image, mode)

    @contextmanager
    def _open(self, source: Path | io.BytesIO) -> Iterator[Image.Image]:
        try:
            with _open_image(source) as image:
                self._check_size(image)
                yield image
        except Image.DecompressionBombError as error:
            raise UserError(f"{self.name}: has over {MAX_PIXELS // 10**6} megapixels") from error
        except UserError:
            raise
        except Exception as error:  # Pillow's decoders have no common exception type.
            reason = getattr(error, "strerror", None) or error
            raise UserError(f"{self.name}: can't read this image ({reason})") from error


@dataclass(frozen=True)
class _EncodedImage(ImageFile):
    """The content of an image file. `path` only names it in messages."""

    content: bytes

    def read_bytes(self) -> bytes:
        return self.content

    def _get_source(self) -> io.BytesIO:
        return io.BytesIO(self.content)


def load_image(
    source: ImageSource, mode: str | None = None, on_truncated: TruncationHandler | None = None
) -> np.ndarray:
    """Converts a path, encoded bytes, Pillow image or array to uint8. See `ImageFile.decode`."""
    if isinstance(source, str | os.PathLike):
        return ImageFile(Path(source)).decode(mode, on_truncated)
    if isinstance(source, bytes | bytearray | memoryview) and getattr(source, "ndim", 1) == 1:
        return _EncodedImage(Path("<bytes>"), bytes(source)).decode(mode, on_truncated)
    if isinstance(source, Image.Image):
        return _to_array(ImageOps.exif_transpose(source), mode)
    pixels = np.asarray(source)
    if pixels.ndim == 3 and pixels.shape[2] == 1:
        pixels = pixels[..., 0]
    has_image_shape = pixels.ndim == 2 or pixels.shape[2:] in ((3,), (4,))
    if not (has_image_shape and 0 < pixels.shape[0] * pixels.shape[1] <= MAX_PIXELS):
        raise UserError(
            "an image must be a path, bytes, or a (height, width) or (height, width, 3 or 4) array "
            f"of up to {MAX_PIXELS // 10**6} megapixels; received shape {pixels.shape}"
        )
    if pixels.dtype.kind == "f" and pixels.min() < -0.25 and pixels.max() < 10:
        raise UserError(
            f"the image array looks normalized, with values from {pixels.min():.2f} to "
            f"{pixels.max():.2f}; pass values from 0 to 255, or floats from 0 to 1"
        )
    pixels = _to_uint8(pixels)
    if pixels.shape[2:] == (4,) or (mode and mode != ("L" if pixels.ndim == 2 else "RGB")):
        return _to_array(Image.fromarray(pixels), mode)
    return pixels


def load_pages(
    path: str | os.PathLike[str],
    mode: str | None = None,
    on_truncated: TruncationHandler | None = None,
) -> Iterator[np.ndarray]:
    """Yields `load_image` of each page of a multi-page TIFF, or of any other image file."""
    return ImageFile(Path(path)).decode_pages(mode, on_truncated)


def _open_image(source: Path | io.BytesIO) -> Image.Image:
    try:
        return Image.open(source, formats=PILLOW_FORMATS)
    except UnidentifiedImageError:
        _register_heif_opener()
        return Image.open(source, formats=["HEIF"])


@cache
def _register_heif_opener() -> None:
    import pillow_heif

    pillow_heif.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)


def _get_orientation(image: Image.Image) -> int:
    orientation = image.getexif().get(Image.ExifTags.Base.Orientation, 1)
    return int(orientation) if orientation in range(1, 9) else 1


def _to_array(image: Image.Image, mode: str | None) -> np.ndarray:
    if image.mode.startswith(("I", "F")):
        image = Image.fromarray(_to_uint8(np.asarray(image)))
    elif image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    mode = mode or ("L" if image.mode == "L" else "RGB")
    return np.asarray(image if image.mode == mode else image.convert(mode))


def _to_uint8(values: np.ndarray) -> np.ndarray:
    """Converts any bit depth to uint8. Floats with a maximum below 2 are read as 0 to 1.

    Larger values keep their eight highest used bits, or are rescaled if an outlier or a high black
    level would then leave fewer than `MIN_LEVEL_COUNT` levels.
    """
    if values.dtype == np.uint8:
        return values
    if values.dtype.kind not in "uif" or not np.isfinite(values).all():
        raise UserError("pixel values must be finite numbers")
    if values.dtype.kind == "f" and values.max() < 2:
        return (values * 255).round().clip(0, 255).astype(np.uint8)
    if excess_bits := max(0, int(values.max()).bit_length() - 8):
        step = 1 + max(values.shape) // 512
        sample = values[::step, ::step]
        low, high = np.percentile(sample, STRETCH_PERCENTILES).tolist()
        if (compacted := _close_gaps(values, sample.clip(low, high))) is not None:
            return compacted
        if 0 < high - low < MIN_LEVEL_COUNT * 2**excess_bits:
            stretched = (values.astype(np.float32) - low) * (255 / (high - low))
            return stretched.round().clip(0, 255).astype(np.uint8)
    integers = values.round().astype(np.int64) if values.dtype.kind == "f" else values
    return (integers.clip(0) >> excess_bits).clip(max=255).astype(np.uint8)


def _close_gaps(values: np.ndarray, sample: np.ndarray) -> np.ndarray | None:
    """Rescales `values` without the gaps in `sample`, or returns None if those are small."""
    # Floats are quantized to 16 bits, or their gaps would measure density instead of emptiness.
    unit = float(np.abs(sample).max()) / 2**16 if sample.dtype.kind == "f" else 1
    levels = np.unique((sample / (unit or 1)).round()) * unit
    if len(gaps := np.diff(levels)) < 2:
        return None
    positions = np.cumulative_sum(
        gaps.clip(max=MAX_GAP_RATIO * np.median(gaps)), include_initial=True
    )
    if 2 * positions[-1] > levels[-1] - levels[0]:
        return None
    return np.interp(values, levels, positions * (255 / positions[-1])).round().astype(np.uint8)
