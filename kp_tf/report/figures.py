"""Matplotlib figures of training histories and validation errors."""

import re
from collections.abc import Mapping

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter

# A curve whose maximum is over this multiple of its minimum gets a log scale.
LOG_SCALE_RATIO = 4
TREND_BINS = 6
# Each figure has one panel. At this width in inches, its 10 pt text is 12 px on a 390 px screen.
FIGURE_WIDTH, FIGURE_DPI = 4.2, 170


def plot_histories(histories: Mapping[str, pd.DataFrame]) -> list[Figure]:
    """Plots loss and error by epoch: validation solid, training dashed, one color per run."""
    figures = []
    titles = {"loss": "loss", "mae_crop_px": "mean absolute error, crop px"}
    for key, title in titles.items():
        figure, axes = _create_figure()
        for index, (name, history) in enumerate(histories.items()):
            style: dict = {"color": f"C{index}", "marker": "." if len(history) < 20 else ""}
            axes.plot(history["epoch"], history[f"val_{key}"], label=_escape_label(name), **style)
            axes.plot(history["epoch"], history[key], linestyle="--", alpha=0.5, **style)
        _format_epoch_axes(axes, title)
        figures.append(figure)
    return figures


def plot_loss_components(history: pd.DataFrame) -> list[Figure]:
    """Plots the validation loss by term and by source, for each of those that `history` has."""
    figures = []
    for name, pattern in {"term": r"val_loss_(\w+)", "source": r"val_(.+)/loss"}.items():
        if matches := [match for key in history if (match := re.fullmatch(pattern, key))]:
            figure, axes = _create_figure()
            for match in matches:
                axes.plot(history["epoch"], history[match[0]], ".-", label=_escape_label(match[1]))
            _format_epoch_axes(axes, f"loss by {name}")
            figures.append(figure)
    return figures


def plot_cumulative_error(percentiles: Mapping[str, list[float]], unit: str) -> Figure:
    figure, axes = _create_figure()
    for name, errors in percentiles.items():
        axes.plot(errors, np.linspace(0, 100, len(errors)), label=_escape_label(name))
    # The limit excludes outliers, which would compress the rest of the curve.
    x_limit = 1.5 * max(np.percentile(errors, 95) for errors in percentiles.values())
    axes.set(xlabel=unit, ylabel="faces below this error, %", xlim=(0, x_limit or 1), ylim=(0, 100))
    axes.legend(loc="lower right")
    return figure


def plot_point_errors(mean_shape: np.ndarray, errors: np.ndarray) -> Figure:
    figure, axes = _create_figure(height=4.6)
    markers = axes.scatter(mean_shape[:, 0], mean_shape[:, 1], 50, errors, cmap="plasma", zorder=2)
    for index, point in enumerate(mean_shape):
        axes.annotate(str(index), point, (4, 4), textcoords="offset points", fontsize=9)
    axes.set(aspect="equal", xticks=[], yticks=[])
    axes.margins(0.1)
    axes.invert_yaxis()
    figure.colorbar(markers, label="mean distance, px", location="bottom", pad=0.03)
    return figure


def plot_error_trends(
    variables: Mapping[str, np.ndarray], errors: np.ndarray, unit: str
) -> list[Figure]:
    """Plots each face's error against each variable, with the medians of quantile bins."""
    figures = []
    for name, values in variables.items():
        figure, axes = _create_figure()
        points = np.c_[values, errors][np.argsort(values)]
        points = points[np.isfinite(points).all(axis=1)]
        axes.scatter(points[:, 0], points[:, 1], s=9, alpha=0.4)
        medians = [
            np.median(part, axis=0) for part in np.array_split(points, TREND_BINS) if len(part)
        ]
        axes.plot(*np.reshape(medians, (-1, 2)).T, color="C3", marker="o")
        axes.set(xlabel=name, ylabel=unit, ylim=(0, None))
        figures.append(figure)
    return figures


def _create_figure(height: float = 3.1) -> tuple[Figure, Axes]:
    figure = Figure((FIGURE_WIDTH, height), dpi=FIGURE_DPI, layout="tight")
    axes = figure.subplots()
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes


def _format_epoch_axes(axes: Axes, title: str) -> None:
    """Labels a plot of curves by epoch, and selects its y scale."""
    low, high = axes.dataLim.intervaly
    if 0 < LOG_SCALE_RATIO * low < high:
        axes.set_yscale("log")
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 100 * low else (1,)))
        # The default labels have exponents, which are too small to read on a phone.
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter(NullFormatter())
    axes.set(xlabel="epoch", ylabel=title)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    axes.legend()


def _escape_label(name: str) -> str:
    """Matplotlib parses dollar signs as math, and omits labels that start with an underscore."""
    return " " + name.replace("$", r"\$")
