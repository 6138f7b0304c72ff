"""`KeypointModel`, which trains any network from images to keypoints."""

import math
from collections.abc import Sequence
from typing import Any

import keras
from keras import layers, ops

from kp_tf import losses
from kp_tf.backend import Tensor
from kp_tf.config.metadata import Metadata
from kp_tf.errors import UserError
from kp_tf.layers.base import Batch, center_crop
from kp_tf.layouts.parts import get_gap_pairs
from kp_tf.losses.coordinates import compute_masked_errors
from kp_tf.models.augmented_model import AugmentedModel, Outputs, StepLosses

# Each term's weight, on the scale of a distance that is a fraction of the crop's longer side.
HEATMAP_WEIGHT, VOTE_WEIGHT, VOTER_WEIGHT = 0.05, 0.3, 0.01
PROBABILITY_WEIGHTS = {"confidence": 0.01, "presence": 0.011, "visibility": 0.008}
# The standard deviation, in cells, of the region that should vote for a keypoint.
VOTE_SIGMA = 0.5
# The confidence target halves with each such error, as a fraction of the crop's longer side.
CONFIDENCE_HALF_LIFE = 0.025
TERMS_BY_OUTPUT = {
    "confidence_logits": "confidence",
    "heatmap_logits": "heatmaps",
    "votes_x": "votes",
    "presence_logits": "presence",
    "visibility_logits": "visibility",
}


@keras.saving.register_keras_serializable("kp_tf")
class KeypointModel(AugmentedModel):
    """Wraps a network with on-device augmentation and metadata. `compile` and `fit` are Keras's.

    The model maps (batch, height, width, channels) images of 0 to 255 to (batch, points, 2) pixels,
    which the compiled loss and metrics receive. The heads of `create_model` add auxiliary terms,
    which are logged as `loss_confidence` and so on, and are not part of the logged `loss`.
    `Landmarker`, `evaluate_model` and `export_model` open the file that `save` writes.

    Args:
        network: A model from `create_model`, or any Keras model from images to (batch, points, 2)
            or (batch, 2 * points) pixels.
        metadata: `datasets.metadata`.
        augmentation: Layers that run in order in each training step. Those of `kp_tf.layers` get
            images and keypoints, and any others get only images.
        weight_averaging: If positive, validation and prediction use a running average of the
            weights over about this fraction of the steps so far, such as 0.05.
        source_names: For several sources, the name under which to log each; "" omits one.
        gap_weight: The weight of a `GapLoss` on facing keypoints of the eyelids and lips.
        heatmap_sigma: The standard deviation of the heatmap head's targets, in cells.

    Raises:
        UserError: The network's output does not match the keypoints, or an augmentation layer
            would move pixels without their keypoints.
    """

    label_keys = ("keypoints", "presence", "visibility")

    def __init__(
        self,
        network: keras.Model,
        metadata: Metadata,
        augmentation: Sequence[keras.Layer] = (),
        weight_averaging: float = 0,
        source_names: Sequence[str] = (),
        gap_weight: float = 0,
        heatmap_sigma: float = 1,
        **kwargs: Any,
    ) -> None:
        super().__init__(network, metadata, augmentation, weight_averaging, source_names, **kwargs)
        self.gap_weight, self.heatmap_sigma = gap_weight, heatmap_sigma
        outputs = self.network_output_names
        terms = [term for output, term in TERMS_BY_OUTPUT.items() if output in outputs]
        self.track_losses(["points", *terms, *["gaps"] * bool(gap_weight)])
        flags = {name: name in outputs for name in ("presence", "visibility", "pupils")}
        architecture = metadata.model.model_copy(update=flags)
        self.metadata = metadata.model_copy(update={"model": architecture})

    def name_outputs(self, outputs: Any) -> Outputs:
        named = dict(outputs) if isinstance(outputs, dict) else {"points": outputs}
        point_count = len(self.metadata.layout.points)
        shape = tuple(getattr(named.get("points"), "shape", ()))
        if shape[1:] not in ((point_count, 2), (2 * point_count,)):
            raise UserError(
                f"The network must return (batch, {point_count}, 2) or (batch, {2 * point_count}) "
                f"for the data's {point_count} keypoints. Received shape: {shape}"
            )
        points = ops.reshape(ops.cast(named["points"], "float32"), (-1, point_count, 2))
        return named | {"points": points}

    def augment(self, images: Tensor, targets: Tensor | Batch, training: bool = True) -> Batch:
        crop = self.metadata.crop
        return center_crop(super().augment(images, targets, training), crop.height, crop.width)

    def call(self, inputs: Tensor | Batch, training: bool = False) -> Tensor | Outputs:
        if isinstance(inputs, dict):
            return super().call(inputs, training)
        # Padded images are cropped, and the result is shifted back into their pixels.
        crop = self.metadata.crop
        batch = center_crop({"images": inputs, "keypoints": 0.0}, crop.height, crop.width)
        return super().call(batch["images"], training) - batch["keypoints"]

    def select_y_true(self, targets: Batch) -> Tensor:
        return targets["keypoints"]

    def select_y_pred(self, outputs: Outputs) -> Tensor:
        return outputs["points"]

    def compute_step_losses(self, targets: Batch, outputs: Outputs, loss: Tensor) -> StepLosses:
        y_true, crop = ops.cast(targets["keypoints"], "float32"), self.metadata.crop
        size, side = (crop.height, crop.width), max(crop.height, crop.width)
        errors, valid_mask = compute_masked_errors(y_true, outputs["points"])
        reported, auxiliary = {"points": loss}, {}

        def compute_term(weight: float, loss: keras.Loss, y_true: Tensor, y_pred: Any) -> Tensor:
            return weight * ops.mean(loss.call(y_true, y_pred))

        heatmaps = outputs.get("heatmap_logits")
        if "votes_x" in outputs:
            vote_loss, heatmap_loss = (
                losses.VoteLoss(size, VOTE_SIGMA),
                losses.HeatmapLoss(size, VOTE_SIGMA),
            )
            votes = outputs["votes_x"], outputs["votes_y"]
            auxiliary["votes"] = compute_term(VOTE_WEIGHT, vote_loss, y_true, votes)
            auxiliary["heatmaps"] = compute_term(VOTER_WEIGHT, heatmap_loss, y_true, heatmaps)
        elif heatmaps is not None:
            heatmap_loss = losses.HeatmapLoss(size, self.heatmap_sigma)
            reported["heatmaps"] = compute_term(HEATMAP_WEIGHT, heatmap_loss, y_true, heatmaps)
        if self.gap_weight:
            pairs = get_gap_pairs(self.metadata.layout)
            weight = self.gap_weight * len(pairs) / len(self.metadata.layout.points)
            gap_loss = losses.GapLoss(pairs, side)
            auxiliary["gaps"] = compute_term(weight, gap_loss, y_true, outputs["points"])

        distances = ops.norm(ops.stop_gradient(errors), axis=2) / side
        confidence = ops.power(0.5, distances / CONFIDENCE_HALF_LIFE)
        probabilities = targets | {"confidence": ops.where(valid_mask, confidence, math.nan)}
        for name, weight in PROBABILITY_WEIGHTS.items():
            if f"{name}_logits" in outputs:
                if name not in probabilities:
                    raise UserError(f"The data has no {name} labels. Set model.{name} for it.")
                cross_entropy, logits = losses.MaskedBinaryCrossentropy(), outputs[f"{name}_logits"]
                auxiliary[name] = compute_term(weight, cross_entropy, probabilities[name], logits)

        count, terms = 2 * ops.sum(ops.cast(valid_mask, "float32")), reported | auxiliary
        logs = {f"loss_{name}": value for name, value in terms.items()}
        logs["loss"] = sum(reported.values())
        logs["mae_crop_px"] = ops.sum(ops.abs(errors)) / ops.maximum(count, 1)
        return StepLosses(sum(terms.values()), logs, count)

    def get_display_points(self, targets: Batch, outputs: Outputs) -> tuple[Tensor, Tensor]:
        return targets["keypoints"], outputs["points"]

    def get_functional_network(self) -> keras.Model:
        if "confidence_logits" in self.network_output_names:
            return self.network
        crop = self.metadata.crop
        image = keras.Input((crop.height, crop.width, crop.channels), name="image")
        outputs = self.network(image)
        outputs = dict(outputs) if isinstance(outputs, dict) else {"points": outputs}
        shape = (len(self.metadata.layout.points), 2)
        outputs["points"] = layers.Reshape(shape, name="points_reshaped")(outputs["points"])
        if "confidence" not in outputs:
            x = layers.GlobalAveragePooling1D("channels_first", name="points_mean")(
                outputs["points"]
            )
            outputs["confidence"] = layers.Rescaling(0.0, 1.0, name="points_confidence")(x)
        return keras.Model(image, outputs, name=f"{self.network.name}_serving")

    def get_config(self) -> dict[str, Any]:
        config = {"gap_weight": self.gap_weight, "heatmap_sigma": self.heatmap_sigma}
        return super().get_config() | config
