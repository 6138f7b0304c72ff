"""Opens Keras files and SavedModels, without running any code that they contain."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from kp_tf.errors import UserError

if TYPE_CHECKING:
    import keras

SIGNATURE = "serving_default"
# The pure ops that networks compute with. None accesses a file, the network or Python.
SAFE_OPS = frozenset(
    """Abs Add AddN AddV2 All Any ArgMax ArgMin AvgPool BatchMatMulV2 BatchToSpaceND BiasAdd
    BroadcastTo Cast Ceil ClipByValue ConcatV2 Const Conv2D Conv2DBackpropInput Cos Cumsum
    DepthToSpace DepthwiseConv2dNative DivNoNan Einsum Elu EnsureShape Equal Erf Erfc Exp ExpandDims
    Expm1 Fill Floor FloorDiv FloorMod FusedBatchNormV3 GatherNd GatherV2 Greater GreaterEqual
    Identity IdentityN LeakyRelu Less LessEqual Log Log1p LogSoftmax LogicalAnd LogicalNot LogicalOr
    MatMul Max MaxPool Maximum Mean Min Minimum MirrorPad Mul Neg NoOp NotEqual OnesLike Pack Pad
    PadV2 PartitionedCall Pow Prod Range ReadVariableOp RealDiv Reciprocal Relu Relu6 Reshape
    ResizeBilinear ResizeNearestNeighbor ReverseV2 Round Rsqrt Select SelectV2 Selu Shape Sigmoid
    Sign Sin Size Slice Softmax Softplus Softsign SpaceToBatchND SpaceToDepth Split SplitV Sqrt
    Square SquaredDifference Squeeze StatefulPartitionedCall StopGradient StridedSlice Sub Sum Tanh
    Tile Transpose Unpack ZerosLike""".split()  # noqa: SIM905
)

ArrayFunction = Callable[[np.ndarray], dict[str, np.ndarray]]


class TensorFlowNetwork:
    """The `Network` of a Keras file or a SavedModel. Unpickling it opens the file again."""

    def __init__(self, file: Path) -> None:
        self.file = file.absolute()
        self.run = (
            _load_saved_model(file) if file.is_dir() else create_keras_network(load_model(file))
        )

    def __call__(self, images: np.ndarray) -> dict[str, np.ndarray]:
        return self.run(images)

    def __reduce__(self) -> tuple:
        return type(self), (self.file,)


def load_model(file: Path) -> keras.Model:
    """Imports Keras, and loads a file's float32 functional model with named outputs."""
    from kp_tf.models.storage import load_serving_model

    return load_serving_model(file)


def create_keras_network(model: keras.Model) -> ArrayFunction:
    """Returns the `Network` of a model in memory."""
    import tensorflow as tf

    return _wrap_arrays(tf.function(model, [tf.TensorSpec(model.input.shape)], autograph=False))


def _load_saved_model(directory: Path) -> ArrayFunction:
    import tensorflow as tf
    from google.protobuf.message import DecodeError

    try:
        _check_ops(directory)
        loaded = tf.saved_model.load(str(directory))
    except (OSError, ValueError, KeyError, DecodeError, tf.errors.OpError) as error:
        raise UserError(f"{directory}: cannot load this SavedModel ({error!s:.200})") from error
    return _wrap_arrays(lambda images: loaded.signatures[SIGNATURE](image=images))


def _check_ops(directory: Path) -> None:
    """Raises a UserError if loading or calling the model can reach an op outside SAFE_OPS."""
    from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

    (graph,) = SavedModel.FromString((directory / "saved_model.pb").read_bytes()).meta_graphs
    library, objects = graph.graph_def.library.function, graph.object_graph_def
    functions = {function.signature.name: function for function in library}
    # Without objects it would load as in TensorFlow 1, which runs ops outside any function.
    if not objects.nodes or len(functions) < len(library) or functions.keys() & SAFE_OPS:
        raise UserError(f"{directory}: is not a SavedModel that kp_tf exported")
    pending, checked = set(objects.concrete_functions), set[str]()
    while pending := pending - checked:
        checked.add(name := pending.pop())
        for node in functions[name].node_def:
            if node.op not in SAFE_OPS:
                raise UserError(
                    f"{directory}: was not loaded, because its op {node.op:.40} could touch files "
                    "or run code"
                )
            pending |= {value.func.name for value in node.attr.values() if value.func.name}


def _wrap_arrays(function: Callable[[Any], Any]) -> ArrayFunction:
    return lambda images: {name: value.numpy() for name, value in function(images).items()}
