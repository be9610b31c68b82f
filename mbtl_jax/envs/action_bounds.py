"""Action bounds that depend on the context, as expressions that a policy file can store.

A policy acts in one fixed box, and an adapter rescales that action to the bounds of each task. Deployment has
to repeat the rescaling without the environment's code, in JAX and in ONNX.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np
from jax.extend.core import Var

from mbtl_jax.envs.jaxpr_analysis import select_traceable
from mbtl_jax.errors import InputError

# A number, {"parameter": name} or {"function": name, "arguments": [expressions]}. Booleans are 0 and 1.
Expression = float | dict[str, Any]

# From JAX's primitives to the names of the array API standard.
_COMPARISONS = {"eq": "equal", "lt": "less", "le": "less_equal", "gt": "greater", "ge": "greater_equal"}
_FUNCTIONS = {
    **{name: name for name in ("add", "abs", "sqrt", "exp", "log", "pow", "sin", "cos", "tanh", "round")},
    **{"sub": "subtract", "mul": "multiply", "div": "divide", "neg": "negative"},
    **{"min": "minimum", "max": "maximum"},
    **_COMPARISONS,
}


def rescale_action(action: Any, policy_low: Any, policy_high: Any, low: Any, high: Any) -> Any:
    """Map `action` linearly from [`policy_low`, `policy_high`] to [`low`, `high`]."""
    ratio = (high - low) / (policy_high - policy_low)
    return (high + low) / 2.0 + (action - (policy_high + policy_low) / 2.0) * ratio


@dataclass(frozen=True)
class ActionBounds:
    """The bounds of each action component as a function of the environment's parameters."""

    low: list[Expression]
    high: list[Expression]
    defaults: dict[str, float]  # of the parameters that occur; the policy's box is the bounds at these values
    overrides: dict[str, float] = field(default_factory=dict)  # the defaults that were changed afterwards

    def override_defaults(self, values: Mapping[str, float]) -> "ActionBounds":
        """Return a copy that uses `values` for the parameters that are not axes."""
        merged = {**self.defaults, **self.overrides, **values}
        changed = {
            name: float(merged[name]) for name, value in self.defaults.items() if merged[name] != value
        }
        return replace(self, overrides=changed)

    def depends_on_axes(self, axes: Sequence[str]) -> bool:
        """Return whether the bounds of a task on `axes` can differ from the policy's box."""
        return bool(self.overrides or self.defaults.keys() & axes)

    def evaluate(self, xp: Any, columns: Mapping[str, Any]) -> tuple[Any, Any]:
        """Compute the bounds of a batch of tasks.

        Args:
            xp: An array namespace, such as `jax.numpy` or an ONNX graph builder.
            columns: The values of each axis, of shape [..., 1].

        Returns:
            The lower and the upper bounds, each [..., components].
        """
        values = {**self.defaults, **self.overrides, **columns}
        zero = 0.0 * next(iter(columns.values()))  # Gives a constant bound the batch shape.
        low, high = (
            xp.concat(
                [zero + _evaluate_expression(xp, expression, values) for expression in expressions], axis=-1
            )
            for expressions in (self.low, self.high)
        )
        return low, high


def trace_action_bounds(
    compute_bounds: Callable[[dict[str, Any]], tuple[Any, Any]],
    defaults: Mapping[str, float],
    shape: tuple[int, ...],
) -> ActionBounds | None:
    """Convert a function from parameters to (low, high) into expressions.

    Args:
        compute_bounds: Takes a dict with some of the parameters. Its results broadcast to `shape`.
        defaults: Every parameter's value, as a Python float, int or bool.
        shape: The shape of an action.

    Returns:
        The expressions, or None if the bounds depend on no parameter.
    """
    traced = select_traceable(compute_bounds, defaults)  # No other parameter can be an axis.
    inputs = [
        {"parameter": name} if isinstance(value, float) else _make_call("round", {"parameter": name})
        for name, value in traced.items()
    ]
    outputs = _interpret_jaxpr(jax.make_jaxpr(compute_bounds)(traced), inputs)
    low, high = (np.broadcast_to(output, shape).ravel().tolist() for output in outputs)
    names = sorted(set(_list_parameters(*low, *high)))
    return ActionBounds(low, high, {name: float(defaults[name]) for name in names}) if names else None


def _make_call(function: str, *arguments: Expression) -> Expression:
    """Return the expression that applies `function` to `arguments`."""
    return {"function": function, "arguments": list(arguments)}


def _list_parameters(*expressions: Expression) -> Iterator[str]:
    """Yield the name of each parameter in `expressions`, with repetitions."""
    for node in expressions:
        if isinstance(node, dict):
            yield from [node["parameter"]] if "parameter" in node else _list_parameters(*node["arguments"])


def _interpret_jaxpr(closed_jaxpr: Any, inputs: Sequence[Any]) -> list[np.ndarray]:
    """Run a jaxpr on object arrays of expressions."""
    jaxpr = closed_jaxpr.jaxpr
    constants = [np.asarray(constant, float) for constant in closed_jaxpr.consts]
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *inputs], strict=True))

    def read_atom(atom: Any) -> np.ndarray:
        return np.asarray(values[atom] if isinstance(atom, Var) else np.asarray(atom.val, float), object)

    for equation in jaxpr.eqns:
        operands = list(map(read_atom, equation.invars))
        if equation.primitive.name == "jit":
            outputs = _interpret_jaxpr(equation.params["jaxpr"], operands)
        else:
            outputs = [_apply_primitive(equation, operands, output.aval) for output in equation.outvars]
        values.update(zip(equation.outvars, outputs, strict=True))
    return list(map(read_atom, jaxpr.outvars))


def _apply_primitive(equation: Any, operands: list[np.ndarray], output: Any) -> Any:
    """Return the expressions for the `output` of one jaxpr `equation`, given those of its `operands`."""
    name, params = equation.primitive.name, equation.params
    is_float = np.issubdtype(output.dtype, np.floating)

    def map_function(function: str, *arrays: Any) -> Any:
        return np.frompyfunc(lambda *scalars: _make_call(function, *scalars), len(arrays), 1)(*arrays)

    if name in _FUNCTIONS and (is_float or name != "div"):
        return map_function(_FUNCTIONS[name], *operands)
    if name in ("integer_pow", "square"):
        return map_function("pow", operands[0], float(params.get("y", 2)))
    if name == "ne":
        return map_function("subtract", 1.0, map_function("equal", *operands))
    if name == "select_n":
        return map_function("choose", *operands)
    if name == "dynamic_slice" and operands[0].ndim == 1 and output.shape == (1,):  # a lookup by category
        return np.full(1, _make_call("choose", operands[1].item(), *operands[0]), object)
    if name == "slice":
        strides = params["strides"] or [1] * output.ndim
        return operands[0][tuple(map(slice, params["start_indices"], params["limit_indices"], strides))]
    if name == "convert_element_type" and np.can_cast(
        equation.invars[0].aval.dtype, output.dtype, "same_kind"
    ):
        return operands[0]
    if name == "squeeze" or (name == "reshape" and params["dimensions"] is None):
        return operands[0].reshape(output.shape)
    if name == "broadcast_in_dim":
        new_axes = [axis for axis in range(output.ndim) if axis not in params["broadcast_dimensions"]]
        return np.broadcast_to(np.expand_dims(operands[0], new_axes), output.shape)
    if name == "concatenate":
        return np.concatenate(operands, params["dimension"])
    if name == "stack":
        return np.stack(operands, params["axis"])
    # Training needs no expression, so an unsupported primitive is an error only when it is evaluated.
    scalars = (scalar for operand in operands for scalar in operand.flat)
    return np.full(output.shape, _make_call(f"jax.lax.{name}", *scalars), object)


def _evaluate_expression(xp: Any, expression: Expression, values: Mapping[str, Any]) -> Any:
    """Evaluate `expression` in the array namespace `xp`, with the parameter `values`."""
    if not isinstance(expression, dict):
        return float(expression)
    if "parameter" in expression:
        return values[expression["parameter"]]
    name = expression["function"]
    arguments = [_evaluate_expression(xp, argument, values) for argument in expression["arguments"]]
    if name == "choose":
        index, result, *choices = arguments
        for choice_index, choice in enumerate(choices, 1):
            result = xp.where(xp.greater(index, choice_index - 0.5), choice, result)
        return result
    if name not in _FUNCTIONS.values():
        raise InputError(
            f"the action bounds depend on an axis through {name}, which deployment cannot evaluate;"
            " write `action_space` with elementwise arithmetic, or make the bound itself the axis"
        )
    result = getattr(xp, name)(*arguments)
    return xp.where(result, 1.0, 0.0) if name in _COMPARISONS.values() else result
