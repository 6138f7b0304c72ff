"""Label formats. Each module has one format's reader, and its writer if `predict` writes it.

`registry.FORMATS` lists the readers. The names below are imported on first use, because prediction
imports the writers in an install that lacks some of the readers' dependencies.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kp_tf.formats.loading import NoLabelsError, convert_layout, is_path, read_faces

__all__ = ["NoLabelsError", "convert_layout", "is_path", "read_faces"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module("kp_tf.formats.loading"), name)
