"""Dependency analysis of traced functions."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
from jax.extend.core import Var


def select_traceable(function: Callable[[dict[str, Any]], Any], values: Mapping[str, Any]) -> dict[str, Any]:
    """Find the parameters that can be traced. One that sets a shape or a Python branch cannot.

    Args:
        function: Takes a dict with some of the parameters.
        values: The value of each parameter.

    Returns:
        The entries of `values` that `function` accepts as tracers, sorted by name.
    """

    def is_traceable(name: str) -> bool:
        try:
            jax.eval_shape(function, {name: values[name]})
        except TypeError:  # JAX's tracer errors derive from it.
            return False
        return True

    return {name: values[name] for name in sorted(values) if is_traceable(name)}


def find_used_arguments(function: Callable[..., Any], *arguments: Any) -> tuple[Any, ...]:
    """Find the inputs on which a function's result may depend.

    Args:
        function: A traceable function.
        *arguments: Example arguments, as pytrees.

    Returns:
        `arguments`, with each leaf replaced by whether the result may depend on it.

    >>> find_used_arguments(lambda x, table: x * table["a"], 1.0, {"a": 2.0, "b": 3.0})
    (True, {'a': True, 'b': False})
    """
    used = _find_used_inputs(jax.make_jaxpr(function)(*arguments).jaxpr)
    return jax.tree.unflatten(jax.tree.structure(arguments), used)


def _find_used_inputs(jaxpr: Any) -> list[bool]:
    """Return for each input of `jaxpr` whether an output may depend on it."""
    # JAX's own `dce_jaxpr` has no rule for `while`, and so reports every operand of such a loop as used.
    live = {variable for variable in jaxpr.outvars if isinstance(variable, Var)}
    for equation in reversed(jaxpr.eqns):
        if live.intersection(equation.outvars):
            operands = zip(equation.invars, _find_used_operands(equation), strict=True)
            live.update(variable for variable, is_used in operands if is_used and isinstance(variable, Var))
    return [variable in live for variable in jaxpr.invars]


def _find_used_operands(equation: Any) -> list[bool]:
    """Return for each operand of `equation` whether an output may depend on it, inspecting sub-jaxprs."""
    name, params = equation.primitive.name, equation.params
    if name in ("jit", "scan"):
        return _find_used_inputs(params["jaxpr"].jaxpr)
    if name == "cond":
        branches = (_find_used_inputs(branch.jaxpr) for branch in params["branches"])
        return [True, *map(any, zip(*branches, strict=True))]
    constants = []
    if name == "while":
        for part in ("cond", "body"):
            constants += _find_used_inputs(params[f"{part}_jaxpr"].jaxpr)[: params[f"{part}_nconsts"]]
    return constants + [True] * (len(equation.invars) - len(constants))
