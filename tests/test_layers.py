import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from kp_tf import Landmarker, UserError, layers
from kp_tf.config.schema import PIXEL_LAYERS, Crop, PixelLayer
from kp_tf.geometry import compute_crop_matrix, transform_points
from kp_tf.images.cropping import crop_image
from kp_tf.layouts import IBUG, Layout
from kp_tf.training.assembly import create_pixel_layer
from tests.samples import compute_centroid, create_noise, draw_dot, get_face_points, load_portrait

BATCH_SIZE = 8
AFFINE_ARGUMENTS = {"rotation": 30, "shift": 0.1, "scale": 0.2, "shear": 10, "stretch": 0.2}
AFFINE_ARGUMENTS |= {"bend": 0.05, "box_jitter": 1}
PHOTOMETRIC_LAYERS = [
    *(layers.RandomTone(**{key: 0.3}, seed=0) for key in ("brightness", "contrast", "gamma")),
    layers.RandomShading(0.5, seed=0),
    layers.RandomNoise(0.5, seed=0),
    *(
        layer(1, seed=0)
        for layer in (layers.RandomBlur, layers.RandomOcclusion, layers.RandomClutter)
    ),
]
ALL_LAYERS = [
    layers.RandomKeypointFlip(IBUG, seed=0),
    layers.RandomKeypointAffine(**AFFINE_ARGUMENTS, seed=0),
    *PHOTOMETRIC_LAYERS[2:],
    *(
        layer(1, seed=0)
        for layer in (layers.RandomBlink, layers.RandomFaceMask, layers.RandomSunglasses)
    ),
]


def create_batch(image, keypoints, size=BATCH_SIZE):
    image = image if image.ndim == 3 else image[..., None]
    return {
        "images": np.repeat(image.astype(np.uint8)[None], size, axis=0),
        "keypoints": np.repeat(np.float32(keypoints)[None], size, axis=0),
    }


def apply(layer, batch):
    outputs = layer(batch)
    return np.asarray(outputs["images"]), np.asarray(outputs["keypoints"])


NOISE = create_batch(create_noise(0, 120, 96), [[40, 40], [70, 40], [np.nan, np.nan]])
RGB_FACE = create_batch(
    np.dstack([create_noise(seed, 64, 64) for seed in range(3)]), get_face_points(IBUG) / 4
)


@settings(max_examples=25)
@given(
    st.fixed_dictionaries(
        {
            "rotation": st.floats(0, 180),
            "shift": st.floats(0, 0.1),
            "scale": st.floats(0, 0.3),
            "shear": st.floats(0, 20),
            "stretch": st.floats(0, 0.2),
            "bend": st.floats(0, 0.1),
            "seed": st.integers(0, 1000),
        }
    ),
    st.tuples(st.floats(50, 70), st.floats(40, 56)),
    st.integers(0, 12),
)
def test_augmentation_transforms_image_and_keypoints_equally(arguments, point, padding):
    point = np.add(point, padding)
    batch = create_batch(
        draw_dot(120 + 2 * padding, 96 + 2 * padding, *point, sigma=2.5).round(), [point]
    )
    batch = layers.RandomKeypointFlip([0], seed=1)(batch)
    images, keypoints = apply(
        layers.RandomKeypointAffine(**arguments, output_size=(96, 120)), batch
    )
    centroids = [compute_centroid(image[..., 0]) for image in images]
    assert np.linalg.norm(centroids - keypoints[:, 0], axis=1).max() < 0.1


@pytest.mark.parametrize("layer", ALL_LAYERS, ids=lambda layer: type(layer).__name__)
def test_layer_follows_keras_conventions(layer):
    config = keras.saving.serialize_keras_object(layer)
    eager, mapped, compiled = (keras.saving.deserialize_keras_object(config) for _ in range(3))
    tf.nest.map_structure(np.testing.assert_array_equal, eager(RGB_FACE, training=False), RGB_FACE)
    expected = eager(RGB_FACE)
    assert np.abs(expected["images"] - RGB_FACE["images"]).max() > 1
    assert np.abs(expected["images"] - eager(RGB_FACE)["images"]).max() > 1
    actual = next(iter(tf.data.Dataset.from_tensors(RGB_FACE).map(mapped)))
    for key in RGB_FACE:
        assert np.mean(np.abs(actual[key] - expected[key]) > 0.1) < 1e-3
    unbatched = {key: value[0] for key, value in RGB_FACE.items()}
    assert tf.function(compiled, jit_compile=True)(unbatched)["images"].shape == (64, 64, 3)


def test_box_jitter_spans_detector_errors():
    batch = create_batch(np.zeros((30, 30)), [[4.5, 4.5], [24.5, 24.5]], size=400)
    corners = apply(layers.RandomKeypointAffine(box_jitter=0.5, box_fraction=2 / 3, seed=0), batch)[
        1
    ]
    sizes = corners[:, 1, 0] - corners[:, 0, 0]
    shifts = (corners.mean(axis=1) - 14.5) / sizes[:, None]
    assert np.mean(sizes == 20) == pytest.approx(0.5, abs=0.07)
    assert [shifts.min(), shifts.max()] == pytest.approx([-0.2, 0.2], abs=0.01)
    assert [20 / sizes.max(), 20 / sizes.min()] == pytest.approx([0.75, 1.25], abs=0.02)


def test_box_jitter_rotation_applies_only_to_jittered_images():
    keypoints = apply(
        layers.RandomKeypointAffine(box_jitter=0.5, box_jitter_rotation=40, seed=0), NOISE
    )[1]
    angles = np.angle((keypoints[:, 1] - keypoints[:, 0]) @ [1, 1j], deg=True)
    assert (angles != 0).tolist() == (keypoints[:, 0] != 40).any(axis=1).tolist()
    assert 10 < np.abs(angles).max() <= 40


def test_flip_swaps_mirror_pairs():
    images, keypoints = apply(layers.RandomKeypointFlip((0, 2, 1), seed=0), NOISE)
    is_flipped = (images == NOISE["images"][:, :, ::-1]).all(axis=(1, 2, 3))
    assert 0 < is_flipped.sum() < BATCH_SIZE
    flipped = [[79, 40], [np.nan, np.nan], [49, 40]]
    np.testing.assert_array_equal(
        keypoints, np.where(is_flipped[:, None, None], flipped, NOISE["keypoints"])
    )


def test_flip_is_disabled_without_mirror_pairs(caplog):
    images, _ = apply(layers.RandomKeypointFlip(Layout(("a", "b", "c"))), NOISE)
    np.testing.assert_array_equal(images, NOISE["images"])
    assert "mirror pairs are unknown" in caplog.text


@pytest.mark.parametrize("training", [True, False])
def test_affine_without_ranges_crops_center(training):
    outputs = layers.RandomKeypointAffine(output_size=(86, 110))(NOISE, training=training)
    np.testing.assert_allclose(outputs["images"], NOISE["images"][:, 5:-5, 5:-5], atol=1e-3)
    np.testing.assert_array_equal(outputs["keypoints"], NOISE["keypoints"] - 5)


@pytest.mark.parametrize(
    "layer",
    [
        *PHOTOMETRIC_LAYERS,
        *(
            layers.RandomKeypointAffine(**{key: value}, seed=0)
            for key, value in AFFINE_ARGUMENTS.items()
        ),
    ],
)
def test_each_image_is_augmented_differently(layer):
    images, keypoints = apply(layer, NOISE)
    assert len({image.round().tobytes() for image in images}) > BATCH_SIZE / 2
    assert 0 <= images.min() <= images.max() <= 255
    is_unchanged = np.array_equal(keypoints, NOISE["keypoints"], equal_nan=True)
    assert is_unchanged == (layer in PHOTOMETRIC_LAYERS)


def test_out_of_range_argument_raises():
    with pytest.raises(UserError, match="`scale` must be a number from 0 to 1"):
        layers.RandomKeypointAffine(scale=15)


PIXEL_LAYER_ARGUMENTS = {
    "keras.RandomBrightness": {"factor": 0.2},
    "keras.RandomContrast": {"factor": 0.2},
    "keras.RandomErasing": {"scale": [0.01, 0.02], "fill_value": 128},
    "keras.RandomPosterization": {"factor": 4},
    "keras.RandomSharpness": {"factor": 0.8},
    "keras.Solarization": {"threshold_factor": [0, 0.1]},
    "keras_cv.GridMask": {"ratio_factor": 0.1},
    "keras_cv.Posterization": {"bits": 4},
    "keras_cv.RandomBrightness": {"factor": 0.2},
    "keras_cv.RandomContrast": {"factor": 0.2},
    "keras_cv.RandomCutout": {"height_factor": 0.1, "width_factor": 0.1},
    "keras_cv.RandomGaussianBlur": {"kernel_size": 3, "factor": [0.4, 0.5]},
    "keras_cv.RandomSharpness": {"factor": 0.8},
    "keras_cv.Solarization": {"threshold_factor": [220, 230]},
}


@pytest.mark.parametrize("name", PIXEL_LAYERS)
def test_third_party_layer_changes_pixels_without_moving_them(name):
    if name.startswith("keras_cv"):
        pytest.importorskip("keras_cv", reason="needs the keras-cv extra")
    keras.utils.set_random_seed(0)
    layer = create_pixel_layer(PixelLayer(name=name, args=PIXEL_LAYER_ARGUMENTS.get(name, {})))
    inputs = NOISE["images"] * np.float32(0.9) + 10
    outputs = tf.function(lambda images: layer(images, training=True))(inputs).numpy()
    assert outputs.shape == inputs.shape
    assert np.abs(outputs - inputs).max() > 1
    # Noise that is shifted by one pixel is uncorrelated with itself.
    for before, after in zip(inputs, outputs, strict=True):
        assert abs(np.corrcoef(before.ravel(), after.ravel())[0, 1]) > 0.3


def test_third_party_layer_error_suggests_argument():
    with pytest.raises(UserError, match="did you mean 'factor'"):
        create_pixel_layer(PixelLayer(name="keras.RandomContrast", args={"facter": 0.1}))


@pytest.fixture
def portrait_batch():
    (face,) = Landmarker()(load_portrait())
    crop = Crop(width=160, height=160, region="box")
    matrix = compute_crop_matrix(crop, face.box)
    return create_batch(
        crop_image(load_portrait(), matrix, crop), transform_points(matrix, face.points)
    )


def test_blink_moves_only_upper_eyelids(portrait_batch):
    images, keypoints = portrait_batch.values()
    # A dot on each upper lid shows where its pixels move.
    dots = sum(draw_dot(160, 160, *(keypoints[0, index] - [0, 0.5]), 0.5) for index in (37, 44))
    closed, moved = apply(layers.RandomBlink(1, seed=0), create_batch(dots, keypoints[0]))
    old_gaps, new_gaps = (np.linalg.norm(p[:, 37] - p[:, 41], axis=1) for p in (keypoints, moved))
    assert (new_gaps < 0.61 * old_gaps).all()
    assert new_gaps.min() < 0.1 * old_gaps.min()
    row_sums = closed[:, :, :80, 0].sum(axis=2)
    centers = row_sums @ np.arange(160) / row_sums.sum(axis=1)
    np.testing.assert_allclose(centers, moved[:, 37, 1] - 0.5, atol=1)
    np.testing.assert_allclose(
        *(np.delete(p, [37, 38, 43, 44], 1) for p in (moved, keypoints)), atol=1e-4
    )
    changed = abs(apply(layers.RandomBlink(1, seed=0), portrait_batch)[0] - images) > 0.1
    assert changed.any()
    assert not changed[:, round(keypoints[0, 29, 1]) :].any()


@pytest.mark.parametrize(
    ("layer_type", "covered", "visible"),
    [(layers.RandomFaceMask, 62, 37), (layers.RandomSunglasses, 37, 62)],
)
def test_drawn_cover_hides_its_part_of_face(portrait_batch, layer_type, covered, visible):
    portrait_batch["images"][:], portrait_batch["keypoints"][0] = 255, np.nan
    images = apply(layer_type(1, seed=0), portrait_batch)[0][..., 0]
    (x, y), (visible_x, visible_y) = (
        portrait_batch["keypoints"][1, [covered, visible]].round().astype(int)
    )
    assert (images[1:, y, x] < 250).all()
    np.testing.assert_allclose(images[:, visible_y, visible_x], 255, atol=1e-3)
    np.testing.assert_allclose(images[0], 255, atol=1e-3)
