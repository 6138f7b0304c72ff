"""Parses and serializes the TFLite file format."""

import copy

import flatbuffers
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType

FILE_IDENTIFIER = b"TFL3"
BUFFER_ALIGNMENT = 16


class _AlignedBuilder(flatbuffers.Builder):
    """Aligns buffers as the schema requires, which its generated Python code does not."""

    def CreateNumpyVector(self, array):  # type: ignore[no-untyped-def]
        if array.dtype == "uint8":
            self.Prep(BUFFER_ALIGNMENT, array.nbytes)
        return super().CreateNumpyVector(array)


def parse_model(content: bytes) -> schema.ModelT:
    return schema.ModelT.InitFromPackedBuf(content)


def serialize_model(model: schema.ModelT) -> bytes:
    builder = _AlignedBuilder()
    builder.Finish(model.Pack(builder), FILE_IDENTIFIER)
    return bytes(builder.Output())


def infer_static_tensors(
    content: bytes, model: schema.ModelT, shape: tuple[int, ...]
) -> list[schema.TensorT]:
    """Returns copies of the model's tensors, with the static shapes for an input of `shape`."""
    resolver = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    interpreter = Interpreter(model_content=content, experimental_op_resolver_type=resolver)
    (graph,) = model.subgraphs
    interpreter.resize_tensor_input(graph.inputs[0], shape)
    interpreter.allocate_tensors()
    shapes = {detail["index"]: detail["shape"] for detail in interpreter.get_tensor_details()}
    tensors = list(map(copy.copy, graph.tensors))
    for index, tensor in enumerate(tensors):
        tensor.shape, tensor.shapeSignature = shapes[index], None
    return tensors
