"""An ONNX graph builder that is also an array namespace, so that NumPy-style code can emit nodes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partialmethod
from typing import Any

import numpy as np

from mbtl_jax.errors import InputError

OPSET, IR_VERSION = 17, 8  # old enough for the runtimes of embedded devices

# The array API's elementwise functions whose operator is not simply their name in camel case.
_OPERATORS = {
    **{"subtract": "Sub", "multiply": "Mul", "divide": "Div", "negative": "Neg", "take": "Gather"},
    **{"minimum": "Min", "maximum": "Max", "logical_and": "And", "matmul": "MatMul"},
    **{"less_equal": "LessOrEqual", "greater_equal": "GreaterOrEqual"},
}


@dataclass(frozen=True)
class Tensor:
    """A value in a graph. Those that reach NumPy-style code have the shape [batch, n]."""

    graph: "Graph"
    name: str
    ndim = 2
    __array_ufunc__ = None  # NumPy operands then defer to the reflected operators.

    def _apply(self, operator: str, is_reflected: bool, other: Any) -> "Tensor":
        return self.graph.add_node(operator, *((other, self) if is_reflected else (self, other)))

    __add__, __radd__ = partialmethod(_apply, "Add", False), partialmethod(_apply, "Add", True)
    __sub__, __rsub__ = partialmethod(_apply, "Sub", False), partialmethod(_apply, "Sub", True)
    __mul__, __rmul__ = partialmethod(_apply, "Mul", False), partialmethod(_apply, "Mul", True)
    __truediv__ = partialmethod(_apply, "Div", False)

    def __getitem__(self, index: tuple[slice, slice]) -> "Tensor":
        """Return `self[:, start:stop]`, where both ends are given."""
        return self.graph.Slice(self, [index[1].start], [index[1].stop], [1])


class Graph:
    """Collects nodes. `graph.MatMul(a, b)` adds that operator, and `graph.multiply(a, b)` its equivalent.

    Other operands become constants: int64 for integers, float32 for Python floats, else their own dtype.
    """

    def __init__(self) -> None:
        try:
            import onnx
        except ImportError:
            raise InputError("exporting needs the extra `onnx`: pip install '.[onnx]'") from None
        self._onnx: Any = onnx
        self._nodes: list[Any] = []
        self._constants: list[Any] = []
        self._inputs: list[Any] = []
        self._outputs: list[Any] = []

    def add_input(self, name: str, shape: tuple[int, ...], dtype: Any = np.float32) -> Any:
        """Declare the input `name`, with `shape` after the batch axis."""
        self._inputs.append(self._make_value_info(name, shape, dtype))
        return Tensor(self, name)

    def add_node(self, operator: str, *operands: Any, **attributes: Any) -> Any:
        """Add one operator, and return its output."""
        inputs, name = list(map(self._get_name, operands)), f"{operator}{len(self._nodes)}"
        self._nodes.append(self._onnx.helper.make_node(operator, inputs, [name], **attributes))
        return Tensor(self, name)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        operator = _OPERATORS.get(name, name[0].upper() + name[1:])
        return lambda *operands, **attributes: self.add_node(operator, *operands, **attributes)

    def clip(self, tensor: Any, low: Any, high: Any) -> Any:
        return self.Min(self.Max(tensor, low), high)  # `Clip` takes scalar bounds only.

    def concat(self, tensors: Sequence[Any], axis: int) -> Any:
        """Concatenate `tensors` along `axis`."""
        return self.Concat(*tensors, axis=axis)

    def min(self, tensor: Any, axis: int, keepdims: bool) -> Any:
        """Return the minimum along `axis`."""
        return self.ReduceMin(tensor, axes=[axis], keepdims=int(keepdims))

    def argmax(self, tensor: Any, axis: int, keepdims: bool) -> Any:
        """Return the first index of the maximum along `axis`."""
        return self.ArgMax(tensor, axis=axis, keepdims=int(keepdims))

    def to_float32(self, tensor: Any) -> Any:
        return self.Cast(tensor, to=self._onnx.TensorProto.FLOAT)

    def add_output(self, name: str, tensor: Tensor, shape: tuple[int, ...], dtype: Any = np.float32) -> None:
        """Declare `tensor` as the output `name`, with `shape` after the batch axis."""
        self._nodes.append(self._onnx.helper.make_node("Identity", [tensor.name], [name]))
        self._outputs.append(self._make_value_info(name, shape, dtype))

    def serialize_model(self, metadata: Mapping[str, str]) -> bytes:
        """Return the model as the content of an ONNX file, after running the ONNX checker."""
        helper = self._onnx.helper
        model = helper.make_model(
            helper.make_graph(self._nodes, "portfolio", self._inputs, self._outputs, self._constants),
            opset_imports=[helper.make_opsetid("", OPSET)],
            ir_version=IR_VERSION,
            producer_name="mbtl_jax",
        )
        helper.set_model_props(model, dict(metadata))
        self._onnx.checker.check_model(model, full_check=True)
        return model.SerializeToString()

    def _make_value_info(self, name: str, shape: tuple[int, ...], dtype: Any) -> Any:
        element_type = self._onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        return self._onnx.helper.make_tensor_value_info(name, element_type, ["batch", *shape])

    def _get_name(self, operand: Any) -> str:
        if isinstance(operand, Tensor):
            return operand.name
        array = np.asarray(operand, np.float32 if type(operand) is float else None)
        array = array if array.dtype.kind == "f" else array.astype(np.int64)
        self._constants.append(self._onnx.numpy_helper.from_array(array, f"constant{len(self._constants)}"))
        return self._constants[-1].name
