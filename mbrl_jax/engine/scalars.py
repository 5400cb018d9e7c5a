"""A graph of scalar operations on lanes, and its emission as one XLA kernel."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

# XLA calls a scalar routine for these, and would then not vectorise the loop that they are in.
SCALAR_CALLS = frozenset(
    """acos acosh asin asinh atan atan2 atanh cbrt cos cosh erf erfc expm1 log log1p pow rem sin
    sinh tan""".split()
)
FOLDS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "add_any": np.add,
    "and": np.bitwise_and,
    "clamp": lambda low, x, high: np.clip(x, low, high),
    "eq": np.equal,
    "ge": np.greater_equal,
    "gt": np.greater,
    "le": np.less_equal,
    "lt": np.less,
    "mul": np.multiply,
    "ne": np.not_equal,
    "neg": np.negative,
    "not": np.invert,
    "or": np.bitwise_or,
    "select_n": lambda which, *cases: np.choose(which.astype(int), cases),
    "sub": np.subtract,
}


class Node:
    """An operation on entries. Once emitted, its `value` has a lane axis unless it is shared."""

    _counter = itertools.count()

    def __init__(self, name: str, operation: Callable[..., Array], operands: Sequence["Entry"]):
        self.name, self.operation, self.operands = name, operation, operands
        self.order = next(self._counter)
        self.value: Array | None = None


Entry = Node | np.generic


class Graph:
    """Builds each distinct operation once, and none that a known operand decides."""

    def __init__(self) -> None:
        self._nodes: dict[Any, Node] = {}

    def apply(self, name: str, operation: Callable[..., Array], *operands: Entry) -> Entry:
        shortcut = _shortcut(name, operands)
        if shortcut is not None:
            return shortcut
        names = [x if isinstance(x, Node) else (x.dtype.char, x.tobytes()) for x in operands]
        key = (name, frozenset(names)) if name in ("add", "mul") else (name, *names)
        if key not in self._nodes:
            self._nodes[key] = Node(name, operation, operands)
        return self._nodes[key]


def emit(entries: Iterable[Entry]) -> None:
    """Give each node among `entries` its value."""
    outputs: list[Any] = list(dict.fromkeys(x for x in entries if _is_pending(x)))
    for node in _pending_ancestors(outputs):
        node.value = _evaluate(node)
    computed = [node for node in outputs if node.operands and node.value.dtype.kind == "f"]
    widest = max((node.value.ndim for node in computed), default=0)
    fused = [node for node in computed if node.value.ndim == widest]
    for node, value in zip(fused, _in_one_kernel([x.value for x in fused]), strict=True):
        node.value = value


def value_of(entry: Entry) -> Any:
    return entry.value if isinstance(entry, Node) else entry


def _is_pending(entry: Entry) -> bool:
    return isinstance(entry, Node) and entry.value is None


def _pending_ancestors(outputs: Sequence[Any]) -> list[Node]:
    found, stack = set(), list(outputs)
    while stack:
        node = stack.pop()
        if _is_pending(node) and node not in found:
            found.add(node)
            stack += node.operands
    return sorted(found, key=lambda node: node.order)


def _evaluate(node: Node) -> Array:
    operands = [value_of(x) for x in node.operands]
    if node.name in ("add_any", "clamp", "select_n"):
        operands = jnp.broadcast_arrays(*operands)
    result = node.operation(*operands)
    if node.name in SCALAR_CALLS and result.ndim:
        return _in_one_kernel([result, -result])[0]  # A loop of its own.
    return result


def _shortcut(name: str, operands: Sequence[Any]) -> Entry | None:
    known = [not isinstance(x, Node) for x in operands]
    if name in FOLDS and all(known):
        with np.errstate(all="ignore"):
            return FOLDS[name](*operands)
    if name == "select_n":
        return operands[1 + int(operands[0])] if known[0] else None
    if name not in ("add", "add_any", "div", "mul", "sub"):
        return None
    left, right = operands
    is_number = lambda x, number: not isinstance(x, Node) and x == number
    if name in ("mul", "div") and (is_number(left, 0) or is_number(right, 1)):
        return left
    if name == "mul":
        return right if is_number(right, 0) or is_number(left, 1) else None
    if name != "div" and is_number(right, 0):
        return left
    return right if name.startswith("add") and is_number(left, 0) else None


def _in_one_kernel(values: list[Any]) -> Sequence[Array]:
    """The identity, written so that XLA computes all the values in one loop over the lanes.

    The CPU backend gives each output its own loop and repeats the work that they share, except
    for the operands of one variadic reduction. So each value is summed with a zero.
    """
    if len(values) < 2:
        return values
    zeros = tuple(np.array(-0.0, value.dtype) for value in values)
    padded = tuple(
        lax.pad(lax.expand_dims(value, [0]), zero, [(0, 1, 0)] + [(0, 0, 0)] * value.ndim)
        for value, zero in zip(values, zeros, strict=True)
    )
    return lax.reduce(padded, zeros, lambda a, b: tuple(map(lax.add, a, b)), (0,))
