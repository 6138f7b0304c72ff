"""Writes the `report.html` of one run."""

from collections.abc import Iterator
from itertools import compress
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from kp_tf.config.metadata import MODEL_FILE, Metadata, read_metadata
from kp_tf.config.run_directory import FACES_FILE
from kp_tf.data.crops import find_seen_faces
from kp_tf.data.sources import read_sources
from kp_tf.data.training_data import TrainingData
from kp_tf.errors import UserError
from kp_tf.evaluation import select_scorable_faces
from kp_tf.images.grids import draw_keypoint_tile
from kp_tf.inference.networks import Network
from kp_tf.inference.tensorflow_files import create_keras_network, load_model
from kp_tf.report import figures
from kp_tf.report.face_errors import GROUPS, FaceErrors
from kp_tf.report.page import Section, write_page
from kp_tf.report.runs import SavedRun, create_config_section, create_score_sections, format_number
from kp_tf.report.summary import summarize_run
from kp_tf.report.verdict import diagnose_run

if TYPE_CHECKING:
    import keras

REPORT_FILE = "report.html"


def write_report(directory: Path, model: keras.Model, network: Network, data: TrainingData) -> None:
    """Saves the validation errors of the finished run in `directory`, and writes its report."""
    metadata = read_metadata(directory / MODEL_FILE)
    faces = FaceErrors.measure(network, metadata, data.validation.faces)
    faces.save(directory / FACES_FILE)
    _render_report(SavedRun.read(directory), model, metadata, faces, directory / REPORT_FILE)


def regenerate_report(directory: Path, file: Path) -> None:
    """Writes a run's report to `file`, from its saved errors or else from its data."""
    run, model = SavedRun.read(directory), load_model(directory / MODEL_FILE)
    metadata = read_metadata(directory / MODEL_FILE)
    if (directory / FACES_FILE).is_file():
        faces: FaceErrors | None = FaceErrors.load(directory / FACES_FILE)
    else:
        faces = _measure_unseen_faces(run, model, metadata)
    _render_report(run, model, metadata, faces, file)


def _measure_unseen_faces(
    run: SavedRun, model: keras.Model, metadata: Metadata
) -> FaceErrors | None:
    """Returns None if the run's data is unreadable, or if the model trained on all of it."""
    try:
        faces = []
        for face_set in read_sources(run.config).values():
            scorable = select_scorable_faces(
                face_set.filter_splits("train", "validation"), metadata
            )
            faces += [face for face in scorable if face.box]
        faces = list(compress(faces, ~find_seen_faces(faces, metadata)))
        return FaceErrors.measure(create_keras_network(model), metadata, faces) if faces else None
    except UserError, OSError:
        return None


def _render_report(
    run: SavedRun, model: keras.Model, metadata: Metadata, faces: FaceErrors | None, file: Path
) -> None:
    from kp_tf.report.layers import create_layer_sections

    sections = list(create_score_sections([run]))
    if faces and len(faces.errors):
        sections += _create_error_sections(faces, metadata)
    if faces:
        sections += create_layer_sections(model, faces.sample)
    sections.append(create_config_section([run]))
    write_page(file, run.name, sections, summarize_run(run, faces), diagnose_run(run, faces))


def _create_error_sections(faces: FaceErrors, metadata: Metadata) -> Iterator[Section]:
    tiles = list(map(draw_keypoint_tile, faces.images, faces.truth, faces.predicted, strict=True))
    captions = [
        f"{faces.names[index]}: {format_number(faces.errors[index], 3)}"
        for index in faces.shown[:, 1]
    ]
    text = f"Labels are green and predictions red. Captions give the {faces.unit}."
    for index, group in enumerate(GROUPS):
        if examples := list(
            compress(zip(tiles, captions, strict=True), faces.shown[:, 0] == index)
        ):
            yield Section(f"{group} faces", text, tiles=examples)

    names, worst = metadata.layout.points, np.argsort(-np.nan_to_num(faces.by_point))[:3]
    text = f"Drawn on the mean shape. Largest: {', '.join(names[index] for index in worst)}."
    figure = figures.plot_point_errors(np.array(metadata.mean_shape), faces.by_point)
    yield Section("Error by point", text, [figure])

    if len(names) > 1:
        variables = {"face size, px": faces.sizes}
        text = "Head turn requires mirror pairs and at least three points."
        if np.isfinite(faces.turns).any():
            variables = {"head turn, %": 100 * faces.turns} | variables
            text = "Head turn is the deviation of the mirror pairs' midpoints from a straight line."
        trends = figures.plot_error_trends(variables, faces.errors, str(faces.unit))
        yield Section("Error against head turn and face size", text, trends)
