"""A symbolic tensor with a NumPy-like interface, whose operations add TFLite operators."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

if TYPE_CHECKING:
    from kp_tf.export.pipeline.graph import Graph, Scope

# A quantized tensor's scale and zero point.
Quantization = tuple[float, int]


def _binary_op(name: str, dtype: Any = None, reflected: bool = False) -> Callable[..., Tensor]:
    def method(self: Tensor, other: Any) -> Tensor:
        operands = [self, _convert_to_tensor(self.graph, other, self.dtype)]
        shape = np.broadcast_shapes(*(operand.shape for operand in operands))
        return self.apply(name, operands[::-1] if reflected else operands, shape, dtype)

    return method


def _unary_op(name: str) -> Callable[..., Tensor]:
    return lambda self: self.apply(name, [self], self.shape)


def _reduction_op(name: str) -> Callable[..., Tensor]:
    def method(self: Tensor, axis: int = -1) -> Tensor:
        inputs = [self, self.graph.add_constant([axis % len(self.shape)], np.int32)]
        shape = np.delete(self.shape, axis).tolist()
        return self.apply(name, inputs, shape, options=schema.ReducerOptionsT())

    return method


@dataclass(eq=False, frozen=True)
class Tensor:
    """The tensor at `index` in a subgraph. Number and array operands become constants."""

    graph: Graph
    scope: Scope
    index: int
    shape: tuple[int, ...]
    dtype: np.dtype
    quantization: Quantization | None = None

    # Makes NumPy defer to this class's reflected operators.
    __array_ufunc__ = None

    __add__ = __radd__ = _binary_op("ADD")
    __mul__ = __rmul__ = _binary_op("MUL")
    __sub__, __rsub__ = _binary_op("SUB"), _binary_op("SUB", reflected=True)
    __truediv__, __rtruediv__ = _binary_op("DIV"), _binary_op("DIV", reflected=True)
    __pow__ = _binary_op("POW")
    __gt__, __ge__ = _binary_op("GREATER", bool), _binary_op("GREATER_EQUAL", bool)
    __lt__, __le__ = _binary_op("LESS", bool), _binary_op("LESS_EQUAL", bool)
    __and__, __or__ = _binary_op("LOGICAL_AND"), _binary_op("LOGICAL_OR")
    maximum, minimum = _binary_op("MAXIMUM"), _binary_op("MINIMUM")
    sqrt, floor, __abs__ = _unary_op("SQRT"), _unary_op("FLOOR"), _unary_op("ABS")
    __invert__ = _unary_op("LOGICAL_NOT")
    sum, mean = _reduction_op("SUM"), _reduction_op("MEAN")
    max, min = _reduction_op("REDUCE_MAX"), _reduction_op("REDUCE_MIN")

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return (self[index] for index in range(len(self)))

    def __bool__(self) -> bool:
        raise TypeError("a symbolic tensor has no truth value; use `where` or `Graph.cond`")

    def __getitem__(self, key: Any) -> Tensor:
        """Supports an index tensor, or constant indices, slices without a step, and None."""
        if isinstance(key, Tensor):
            return self.take(key)
        shape = np.broadcast_to(0, self.shape)[key].shape
        parts = [part for part in np.index_exp[key] if part is not None]
        parts += [slice(None)] * (len(self.shape) - len(parts))
        axes = [np.arange(side)[part].ravel() for side, part in zip(self.shape, parts, strict=True)]
        starts, sizes = [axis[0] for axis in axes], tuple(map(len, axes))
        sliced = self
        if sizes != self.shape:
            bounds = [self.graph.add_constant(values, np.int32) for values in (starts, sizes)]
            sliced = self.apply("SLICE", [self, *bounds], sizes)
        return sliced if sizes == shape else sliced.reshape(*shape)

    def __matmul__(self, other: Any) -> Tensor:
        """Multiplies (rows, n) by (n, columns)."""
        other = _convert_to_tensor(self.graph, other, self.dtype)
        shape, options = (len(self), other.shape[1]), schema.BatchMatMulOptionsT()
        return self.apply("BATCH_MATMUL", [self, other], shape, options=options)

    def apply(
        self,
        name: str,
        inputs: Sequence[Tensor],
        shape: Sequence[int],
        dtype: Any = None,
        options: Any = None,
        quantization: Quantization | None = None,
    ) -> Tensor:
        """Adds the operator `name` and returns its output, by default of this tensor's type."""
        quantization = quantization if dtype else self.quantization
        output = self.graph.add_tensor(shape, dtype or self.dtype, quantization)
        self.graph.add_operator(name, inputs, [output], options)
        return output

    def reshape(self, *shape: int) -> Tensor:
        shape = np.broadcast_to(0, self.shape).reshape(shape).shape
        # As a second input, a scalar's empty shape would be treated as dynamic.
        return self.apply("RESHAPE", [self], shape, options=schema.ReshapeOptionsT(list(shape)))

    def astype(self, dtype: Any) -> Tensor:
        return self.apply("DEQUANTIZE" if self.quantization else "CAST", [self], self.shape, dtype)

    def take(self, indices: Any, axis: int = 0) -> Tensor:
        indices = _convert_to_tensor(self.graph, indices, np.int32)
        shape = (*self.shape[:axis], *indices.shape, *self.shape[axis + 1 :])
        return self.apply("GATHER", [self, indices], shape, options=schema.GatherOptionsT(axis))

    def clip(self, low: Any, high: Any) -> Tensor:
        return self.maximum(low).minimum(high)

    def argmax(self) -> Tensor:
        """Returns the index of a vector's first maximum."""
        inputs = [self, self.graph.add_constant(0, np.int32)]
        options = schema.ArgMaxOptionsT(schema.TensorType.INT32)
        return self.apply("ARG_MAX", inputs, (), np.int32, options)

    def top_k_indices(self, count: int) -> Tensor:
        """Returns the indices of a vector's `count` largest values, in descending order."""
        outputs = [self.graph.add_tensor([count], dtype) for dtype in (self.dtype, np.int32)]
        self.graph.add_operator(
            "TOPK_V2", [self, self.graph.add_constant(count, np.int32)], outputs
        )
        return outputs[1]


def where(condition: Tensor, x: Any, y: Any) -> Tensor:
    """Selects between float values, as `np.where` does."""
    inputs = [condition, *(_convert_to_tensor(condition.graph, value) for value in (x, y))]
    shape = np.broadcast_shapes(*(tensor.shape for tensor in inputs))
    return condition.apply("SELECT_V2", inputs, shape, np.float32)


def concatenate(parts: Sequence[Tensor], axis: int = 0) -> Tensor:
    first, options = parts[0], schema.ConcatenationOptionsT(axis)
    shape = (*first.shape[:axis], sum(part.shape[axis] for part in parts), *first.shape[axis + 1 :])
    return first.apply("CONCATENATION", parts, shape, options=options) if parts[1:] else first


def _convert_to_tensor(graph: Graph, value: Any, dtype: Any = np.float32) -> Tensor:
    return value if isinstance(value, Tensor) else graph.add_constant(value, dtype)
