"""Builds a TFLite flatbuffer from symbolic operations and embedded networks.

TensorFlow's converter cannot import a quantized network, so the flatbuffer is written directly.
"""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from kp_tf.export.flatbuffer import infer_static_tensors, parse_model, serialize_model
from kp_tf.export.pipeline.tensor import Quantization, Tensor
from kp_tf.inference.networks import Network
from kp_tf.inference.tflite import TFLiteNetwork

SCHEMA_VERSION = 3
# Older runtimes read operator codes from an int8 field.
MAX_DEPRECATED_CODE = 127


@dataclass(eq=False)
class Scope:
    """A subgraph. `captures` maps tensors of enclosing subgraphs to their local placeholders."""

    index: int
    subgraph: schema.SubGraphT
    captures: dict[Tensor, Tensor] = field(default_factory=dict)


class Graph:
    """A TFLite model under construction. Operations are added to the innermost open subgraph."""

    def __init__(self) -> None:
        self.model = schema.ModelT(SCHEMA_VERSION, [], [], "kp_tf pipeline", [schema.BufferT()])
        self.model.signatureDefs = []
        self._scopes: list[Scope] = []
        self._buffers: dict[bytes, int] = {b"": 0}
        self._opcodes: dict[tuple[int, int, bytes | None], int] = {}
        self._unpack_network = cache(_unpack_network)

    def to_bytes(self) -> bytes:
        return serialize_model(self.model)

    def add_signature(self, name: str, function: Callable[..., Any], **specs: np.ndarray) -> None:
        """Traces `function`, which maps tensors shaped like `specs` to a dict of tensors."""
        with self._open_scope() as scope:
            inputs = {
                key: self.add_tensor(spec.shape, spec.dtype, (1, 0) if spec.dtype == "u1" else None)
                for key, spec in specs.items()
            }
            outputs = function(**inputs)
        tensor_maps = []
        for tensors in (inputs, outputs):
            tensor_maps.append([schema.TensorMapT(key, t.index) for key, t in tensors.items()])
            for key, tensor in tensors.items():
                scope.subgraph.tensors[tensor.index].name = key
        scope.subgraph.inputs = [tensor.index for tensor in inputs.values()]
        scope.subgraph.outputs = [tensor.index for tensor in outputs.values()]
        self.model.signatureDefs.append(schema.SignatureDefT(*tensor_maps, name, scope.index))

    def add_tensor(
        self, shape: Sequence[int], dtype: Any, quantization: Quantization | None = None
    ) -> Tensor:
        """Adds a tensor without a value, as an input or an operator's output."""
        scope, dtype = self._scopes[-1], np.dtype(dtype)
        index = len(scope.subgraph.tensors)
        table = schema.TensorT(list(shape), getattr(schema.TensorType, dtype.name.upper()))
        table.name, table.hasRank = str(index), True
        if quantization:
            table.quantization = schema.QuantizationParametersT(None, None, *zip(quantization))
        scope.subgraph.tensors.append(table)
        return Tensor(self, scope, index, tuple(shape), dtype, quantization)

    def add_constant(
        self, values: Any, dtype: Any = np.float32, quantization: Quantization | None = None
    ) -> Tensor:
        array = np.asarray(values, dtype)
        tensor = self.add_tensor(array.shape, dtype, quantization)
        tensor.scope.subgraph.tensors[tensor.index].buffer = self._add_buffer(array.tobytes())
        return tensor

    def add_operator(
        self, name: str, inputs: Sequence[Tensor], outputs: Sequence[Tensor], options: Any = None
    ) -> None:
        """Adds the built-in operator `name`. `options` is its options table from the schema."""
        opcode = self._add_opcode(getattr(schema.BuiltinOperator, name))
        operator = schema.OperatorT(opcode, self._capture(inputs), self._capture(outputs))
        if options:
            options_name = type(options).__name__.removesuffix("T")
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, options_name)
            operator.builtinOptions = options
        self._scopes[-1].subgraph.operators.append(operator)

    def call_network(self, network: Network, image: Tensor) -> dict[str, Tensor]:
        """Inlines a TFLite network, applied to `image`. All calls share one copy of its weights."""
        assert isinstance(network, TFLiteNetwork)
        source, scope = self._unpack_network(network.content), self._scopes[-1]
        (main, *callees), (signature,) = source.subgraphs, source.signatureDefs
        tensors, spec = main.tensors, main.tensors[main.inputs[0]]
        if spec.shapeSignature is not None or tuple(spec.shape) != image.shape:
            tensors = infer_static_tensors(network.content, source, image.shape)
        aliases = {main.inputs[0]: self._capture([image])[0]}
        start, subgraph_offset = len(scope.subgraph.tensors), len(self.model.subgraphs) - 1
        self._copy_subgraph(source, tensors, main.operators, subgraph_offset, aliases)
        # Control flow, as in a recurrent layer, calls further subgraphs.
        for callee in callees:
            with self._open_scope() as target:
                self._copy_subgraph(source, callee.tensors, callee.operators, subgraph_offset, {})
                target.subgraph.inputs, target.subgraph.outputs = callee.inputs, callee.outputs
        outputs = {output.name.decode(): output.tensorIndex for output in signature.outputs}
        return {
            name: Tensor(self, scope, start + index, tuple(tensors[index].shape), np.dtype("f4"))
            for name, index in outputs.items()
        }

    def while_loop[State](
        self, condition: Tensor, state: State, body: Callable[[State], tuple[Tensor, State]]
    ) -> State:
        """Runs `condition, state = body(state)` while `condition`. Returns the final state."""
        variables = _flatten((condition, state))
        with self._open_scope() as body_scope:
            inputs = self._add_tensors_like(variables)
            outputs = self._capture(_flatten(body(_pack_like(state, iter(inputs[1:])))))
            captured = self._capture(list(body_scope.captures))
            body_scope.subgraph.inputs = self._capture(inputs) + captured
            body_scope.subgraph.outputs = outputs + captured
        variables += body_scope.captures
        with self._open_scope() as condition_scope:
            inputs = self._add_tensors_like(variables)
            condition_scope.subgraph.inputs = self._capture(inputs)
            condition_scope.subgraph.outputs = self._capture([inputs[0].reshape(1)])
        results = self._add_tensors_like(variables)
        options = schema.WhileOptionsT(condition_scope.index, body_scope.index)
        self.add_operator("WHILE", variables, results, options)
        return _pack_like(state, iter(results[1:]))

    def cond[State](self, condition: Tensor, true_fn: Callable[[], State], state: State) -> State:
        """Returns the result of `true_fn` if `condition` is true, and `state` otherwise."""
        default = _flatten(state)
        with self._open_scope() as then_scope:
            # A branch's input cannot also be its output.
            outputs = [
                t if t.scope is then_scope else t.reshape(*t.shape) for t in _flatten(true_fn())
            ]
            then_scope.subgraph.outputs = self._capture(outputs)
            # Both branches must take the same inputs.
            self._capture(default)
            then_scope.subgraph.inputs = self._capture(list(then_scope.captures))
        with self._open_scope() as else_scope:
            else_scope.subgraph.inputs = self._capture(list(then_scope.captures))
            else_scope.subgraph.outputs = self._capture([t.reshape(*t.shape) for t in default])
        results = self._add_tensors_like(default)
        options = schema.IfOptionsT(then_scope.index, else_scope.index)
        self.add_operator("IF", [condition, *then_scope.captures], results, options)
        return _pack_like(state, iter(results))

    @contextmanager
    def _open_scope(self) -> Iterator[Scope]:
        scope = Scope(len(self.model.subgraphs), schema.SubGraphT([], [], [], []))
        self.model.subgraphs.append(scope.subgraph)
        self._scopes.append(scope)
        yield scope
        self._scopes.pop()

    def _copy_subgraph(
        self,
        source: schema.ModelT,
        tensors: Sequence[schema.TensorT],
        operators: Sequence[schema.OperatorT] | None,
        subgraph_offset: int,
        aliases: dict[int, int],
    ) -> None:
        """Appends part of `source` to the open subgraph. `aliases` replaces tensors by index."""
        target = self._scopes[-1].subgraph
        indices = {index: len(target.tensors) + index for index in range(len(tensors))}
        indices |= {-1: -1, **aliases}  # -1 marks an omitted optional input.
        for tensor in map(copy.copy, tensors):
            weights = source.buffers[tensor.buffer].data
            tensor.name = str(len(target.tensors))
            tensor.buffer = 0 if weights is None else self._add_buffer(weights.tobytes())
            target.tensors.append(tensor)
        for operator in map(copy.deepcopy, operators or ()):
            code = source.operatorCodes[operator.opcodeIndex]
            operator.opcodeIndex = self._add_opcode(code.builtinCode, code.version, code.customCode)
            for name in ("inputs", "outputs", "intermediates"):
                if (original := getattr(operator, name)) is not None:
                    setattr(operator, name, [indices[index] for index in original])
            for options in filter(None, (operator.builtinOptions, operator.builtinOptions2)):
                for name in (name for name in vars(options) if name.endswith("SubgraphIndex")):
                    setattr(options, name, getattr(options, name) + subgraph_offset)
            target.operators.append(operator)

    def _add_tensors_like(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [self.add_tensor(t.shape, t.dtype, t.quantization) for t in tensors]

    def _capture(self, tensors: Sequence[Tensor]) -> list[int]:
        """Returns the tensors' indices in the open subgraph, capturing those of outer scopes."""
        scope = self._scopes[-1]
        for tensor in tensors:
            if tensor.scope is not scope and tensor not in scope.captures:
                (scope.captures[tensor],) = self._add_tensors_like([tensor])
        return [scope.captures.get(tensor, tensor).index for tensor in tensors]

    def _add_buffer(self, data: bytes) -> int:
        if data not in self._buffers:
            self._buffers[data] = len(self.model.buffers)
            self.model.buffers.append(schema.BufferT(np.frombuffer(data, np.uint8)))
        return self._buffers[data]

    def _add_opcode(self, code: int, version: int = 1, custom_code: bytes | None = None) -> int:
        if (key := (code, version, custom_code)) not in self._opcodes:
            self._opcodes[key] = len(self.model.operatorCodes)
            table = schema.OperatorCodeT(min(code, MAX_DEPRECATED_CODE), custom_code, version, code)
            self.model.operatorCodes.append(table)
        return self._opcodes[key]


def map_tensors[State](function: Callable[..., Tensor], *states: State) -> State:
    """Calls `function` on the corresponding tensors of nested tuples."""
    return _pack_like(states[0], map(function, *map(_flatten, states), strict=True))


def _flatten(state: Any) -> list[Tensor]:
    """Returns the tensors of nested tuples, whose other leaves are None."""
    if isinstance(state, tuple):
        return [tensor for part in state for tensor in _flatten(part)]
    return [] if state is None else [state]


def _pack_like(state: Any, tensors: Iterator[Tensor]) -> Any:
    """The inverse of `_flatten`, with the structure and tuple types of `state`."""
    if isinstance(state, tuple):
        return getattr(state, "_make", tuple)([_pack_like(part, tensors) for part in state])
    return None if state is None else next(tensors)


def _unpack_network(content: bytes) -> schema.ModelT:
    """Unpacks a network, so that copies of a tensor serialize its quantization table only once."""
    model = parse_model(content)
    for tensor in model.subgraphs[0].tensors:
        if tensor.quantization:
            tensor.quantization.Pack = cache(tensor.quantization.Pack)
    return model
