import copy
import os
import pickle
import struct
import subprocess
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import numpy as np
import pillow_heif
import pytest
from PIL import Image
from skimage import data as samples

from kp_tf import Landmarker, UserError
from kp_tf.images.cropping import to_grayscale
from kp_tf.images.loading import ImageFile, load_pages
from tests.samples import PORTRAIT, get_eye_centers, load_portrait

# For writing the HEIC test files.
pillow_heif.register_heif_opener()

landmarker = Landmarker()
IMAGE = Image.fromarray(load_portrait())
FACE_SIDE = 180
# The centroids of the six iBUG points of each eye, model-labelled by MediaPipe's face mesh.
EYES = np.array([[222.4, 191.7], [306.7, 188.0]])


def assert_eyes(faces, eyes=EYES, tolerance=4):
    (face,) = faces
    np.testing.assert_allclose(get_eye_centers(face.points), eyes, atol=tolerance)


def create_group_image(sides):
    """Returns a grid of portraits, six per row, and their (faces, 2, 2) eye positions."""
    grid, eyes = Image.new("RGB", (1500, 1250), "gray"), []
    for index, side in enumerate(sides):
        scale, corner = side / FACE_SIDE, (index % 6 * 250 + index, index // 6 * 250)
        grid.paste(IMAGE.resize([round(scale * length) for length in IMAGE.size]), corner)
        eyes.append(scale * (EYES + 0.5) - 0.5 + corner)
    return grid, np.array(eyes)


def test_path_and_array_inputs_give_identical_points():
    (face,) = landmarker(str(PORTRAIT))
    assert (face.points.shape, face.points.dtype) == ((68, 2), np.float32)
    assert_eyes([face])
    rgb, gray = load_portrait(), to_grayscale(load_portrait())
    opaque = np.dstack([rgb, np.full_like(gray, 255)])
    for image in (
        IMAGE,
        rgb,
        gray,
        gray[..., None],
        opaque,
        rgb / 255,
        1.0 * rgb,
        gray * np.uint16(257),
    ):
        np.testing.assert_array_equal(landmarker(image)[0].points, face.points)


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        *[("a.png", mode) for mode in ("P", "LA", "RGBA", "I;16")],
        *[("a.tiff", mode) for mode in ("CMYK", "I;16B", "F")],
        *[("a.jpg", "CMYK"), ("a.webp", "RGB"), ("a.bmp", "RGB")],
        *[("a.HEIC", "RGB"), ("a.avif", "RGB"), ("a.jfif", "RGB"), ("a.gif", "P")],
    ],
)
def test_decodes_all_file_formats_and_modes(name, mode, tmp_path):
    gray16 = (np.asarray(IMAGE.convert("L")) * np.uint16(257)).astype(
        ">u2" if "6B" in mode else "<u2"
    )
    (Image.fromarray(gray16) if "16" in mode else IMAGE.convert(mode)).save(tmp_path / name)
    assert_eyes(landmarker(tmp_path / name))


@pytest.mark.parametrize("name", ["a.jpg", "a.tiff", "a.webp", "a.avif", "a.heic"])
def test_exif_orientation_is_applied(name, tmp_path):
    exif = Image.Exif()
    exif[Image.ExifTags.Base.Orientation] = 6
    IMAGE.rotate(90, expand=True).save(tmp_path / name, exif=exif.tobytes())
    assert_eyes(landmarker(tmp_path / name))
    assert ImageFile(tmp_path / name).read_size() == IMAGE.size


def test_heif_opener_is_registered_on_first_use(tmp_path):
    IMAGE.save(tmp_path / "a.heic")
    script = """
import sys
from PIL import Image
from kp_tf.images.loading import load_image
for path in sys.argv[1:]:
    print(load_image(path).shape, "HEIF" in Image.OPEN)
"""
    command = [sys.executable, "-c", script, PORTRAIT, tmp_path / "a.heic"]
    lines = subprocess.check_output(command, text=True).splitlines()
    assert lines == ["(600, 512, 3) False", "(600, 512, 3) True"]


def test_truncated_jpeg_warns_and_returns_face(tmp_path, monkeypatch):
    (tmp_path / "short.jpg").write_bytes(PORTRAIT.read_bytes()[:-3000])
    with pytest.warns(UserWarning, match="short.jpg: is truncated"):
        (face,) = landmarker(tmp_path / "short.jpg")
    with monkeypatch.context() as patch:
        patch.setattr("PIL.ImageFile.LOAD_TRUNCATED_IMAGES", True)
        (expected,) = landmarker(np.asarray(Image.open(tmp_path / "short.jpg")))
    np.testing.assert_array_equal(face.points, expected.points)
    with pytest.raises(UserError, match="truncated"):
        ImageFile(tmp_path / "short.jpg").decode()


def test_handles_low_contrast_and_high_bit_depth():
    gray = to_grayscale(load_portrait())
    with_outlier, thermal = gray * np.uint16(4), gray * np.uint16(2) + np.uint16(29_000)
    with_outlier[3, 3] = 65_535
    for image in (load_portrait() // 20, gray // 8 + 180, with_outlier, thermal, thermal / 100):
        assert_eyes(landmarker(image))


@pytest.mark.parametrize("artifact", ["glint", "blurred glint", "border", "both"])
def test_high_bit_depth_outliers_do_not_hide_face(artifact):
    thermal = to_grayscale(load_portrait()) * np.uint16(2) + np.uint16(29_000)
    if artifact != "border":
        thermal[:30, :30] = 65_535
    if artifact == "blurred glint":
        thermal[:30, 30:130] = np.linspace(65_535, 30_000, 100)
    if artifact in ("border", "both"):
        thermal[-20:] = 0
    for image in (thermal, thermal / 100):
        assert_eyes(landmarker(image))


def test_load_pages_yields_every_tiff_page(tmp_path):
    first, *others = pages = [IMAGE, IMAGE.reduce(2).convert("L"), IMAGE.rotate(90, expand=True)]
    first.save(tmp_path / "a.tiff", save_all=True, append_images=others)
    for actual, expected in zip(load_pages(tmp_path / "a.tiff"), pages, strict=True):
        np.testing.assert_array_equal(actual, expected)
    assert [page.shape for page in load_pages(PORTRAIT, "L")] == [(600, 512)]


def test_provided_box_is_as_accurate_in_dark_image():
    (face,) = landmarker(load_portrait() // 30, [(170, 160, 185, 175)])
    assert_eyes([face])
    assert face.score > 0.9


def test_detects_thirty_faces_down_to_forty_pixels():
    image, eyes = create_group_image(np.linspace(70, 40, 30))
    faces = landmarker(image)
    assert [face.id for face in faces] == list(range(30))
    assert faces[0].box.side == max(face.box.side for face in faces)
    errors = np.abs(eyes[:, None] - [get_eye_centers(face.points) for face in faces]).max(
        axis=(2, 3)
    )
    assert errors.min(axis=1).max() < 2


def test_detects_large_and_small_face_in_48_megapixels(tmp_path):
    image = Image.new("RGB", (8000, 6000))
    # Excludes the cap, whose badge scores near `min_score` when upscaled 10 times.
    image.paste(IMAGE.crop((130, 135, 400, 400)).resize((2700, 2650)), (1300, 1350))
    image.paste(IMAGE.reduce(4), (7000, 5000))
    image.save(tmp_path / "large.jpg")
    huge, small = landmarker(tmp_path / "large.jpg")
    assert_eyes([huge], 10 * EYES + 4.5, 40)
    assert_eyes([small], EYES / 4 + [7000, 5000], 2)


@pytest.mark.parametrize("degrees", [-135, -90, -45, 45, 90, 135, 180])
def test_detects_rotated_face(degrees):
    rotation, center = np.exp(-1j * np.radians(degrees)), 255.5 + 299.5j
    (upright,) = landmarker(IMAGE)
    eyes = (get_eye_centers(upright.points) @ [1, 1j] - center) * rotation + center
    faces = landmarker(IMAGE.rotate(degrees, Image.Resampling.BILINEAR))
    assert_eyes(faces, np.c_[eyes.real, eyes.imag], tolerance=3)


@pytest.mark.parametrize("window", [(205, 0, 512, 600), (0, 170, 512, 600), (0, 0, 325, 290)])
def test_detects_face_truncated_by_image_border(window):
    assert_eyes(landmarker(IMAGE.crop(window)), EYES - window[:2], 6)


@pytest.mark.parametrize(
    "name", ["coffee", "coins", "brick", "page", "rocket", "hubble_deep_field"]
)
def test_image_without_faces_returns_empty_list(name):
    assert landmarker(getattr(samples, name)()) == []


@pytest.mark.parametrize("shape", [(1, 1), (3, 900), (200, 200, 3)])
def test_uniform_image_returns_empty_list(shape):
    assert landmarker(np.zeros(shape, np.uint8)) == []


def test_provided_boxes_are_kept_and_detector_function_boxes_are_verified():
    boxes = [(0, 400, 150, 150), (170, 160, 185, 175)]
    background, face = landmarker(PORTRAIT, boxes=boxes)
    assert (background.box, face.box) == tuple(boxes)
    assert background.score < landmarker.min_score < face.score
    assert landmarker(PORTRAIT, boxes=[]) == []
    assert_eyes(Landmarker(detector=lambda rgb: boxes * (rgb.shape == (600, 512, 3)))(PORTRAIT))


def test_accurate_model_works_with_bundled_detector():
    assert_eyes(Landmarker("accurate")(PORTRAIT))


def test_landmarker_is_thread_safe():
    images = [load_portrait()[: 400 + 10 * index] for index in range(12)]
    with ThreadPoolExecutor(4) as pool:
        for image, (face,) in zip(images, pool.map(landmarker, images), strict=True):
            np.testing.assert_array_equal(face.points, landmarker(image)[0].points)


@pytest.mark.parametrize("side", [11_000, 60_000])
def test_oversized_image_is_rejected_before_decoding(side, tmp_path):
    Image.new("L", (1, 1)).save(file := tmp_path / "a.png")
    content = file.read_bytes()
    header = b"IHDR" + struct.pack(">II", side, side) + content[24:29]
    file.write_bytes(content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:])
    with pytest.raises(UserError, match="over 120 megapixels"):
        landmarker(file)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([np.zeros((3, 50, 50))], r"shape \(3, 50, 50\)"),
        ([np.full((50, 50), np.nan)], "finite"),
        ([(load_portrait() / 255 - 0.45) / 0.23], "looks normalized"),
        ([PORTRAIT, [1, 2, 3]], "rows of left, top"),
        ([PORTRAIT, [[900, 0, 50, 50]]], "outside the"),
    ],
)
def test_invalid_input_raises_descriptive_error(arguments, message):
    with pytest.raises(UserError, match=message):
        landmarker(*arguments)


@pytest.mark.parametrize(
    "options", [{"passes": 7}, {"min_score": 45}, {"min_face": 0}, {"max_faces": 0}, {"model": 3}]
)
def test_invalid_option_error_names_the_option(options):
    with pytest.raises(UserError, match=f"^{next(iter(options))} must be"):
        Landmarker(**options)


def test_pickle_and_deepcopy_preserve_predictions():
    for clone in (pickle.loads(pickle.dumps(landmarker)), copy.deepcopy(landmarker)):
        np.testing.assert_array_equal(clone(IMAGE)[0].points, landmarker(IMAGE)[0].points)


def test_concurrent_construction_preserves_stderr():
    before = os.fstat(2)
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(lambda _: Landmarker()(load_portrait()[::4, ::4]), range(24)))
    assert os.path.samestat(os.fstat(2), before)


@pytest.mark.parametrize("side", [160, 256, 1024])
def test_detects_face_larger_than_image(side):
    close_up = IMAGE.crop((185, 160, 345, 320)).resize((side, side))
    assert_eyes(landmarker(close_up), (EYES - [185, 160]) * side / 160, 6 * side / 160)


def test_max_faces_returns_largest_faces():
    image, _ = create_group_image([45, 80, 60, 50, 70, 40])
    all_faces = landmarker(image)
    for count in (1, 3, 7):
        largest = Landmarker(max_faces=count)(image)
        centers = ([face.box.center for face in faces] for faces in (largest, all_faces[:count]))
        np.testing.assert_allclose(*centers, atol=2)


def test_lowering_min_face_only_adds_faces():
    image, _ = create_group_image(np.linspace(70, 30, 24))
    noisy = np.random.default_rng(0).normal(to_grayscale(np.asarray(image)), 25).clip(0, 255)
    detected = [
        {(*face.box.center // 250,) for face in Landmarker(min_face=side)(noisy)}
        for side in (60, 40, 30, 20)
    ]
    assert len(detected[1]) > 12
    assert all(fewer <= more for fewer, more in pairwise(detected))


def test_occlusion_lowers_confidence_but_not_score():
    occluded = load_portrait().copy()
    occluded[225:340, 170:360] = 200
    (unoccluded,), (face,) = landmarker(IMAGE), landmarker(occluded)
    assert face.score > 0.7
    assert face.confidence[48:].mean() < unoccluded.confidence[48:].mean() - 0.1
