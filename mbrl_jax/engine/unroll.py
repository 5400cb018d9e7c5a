"""Rewrite a small array program as scalar operations, each acting on a vector of lanes.

Under `vmap`, code such as `jnp.array([x[1], -jnp.sin(x[0])])` becomes slices, transposes and
concatenations that XLA's CPU backend does not vectorise, and it spends ten times longer on them
than on the arithmetic. Here entries are moved while tracing, products with a constant zero are
dropped, and XLA gets straight-line code. A primitive without a rule runs whole, under `vmap`.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn
from jaxtyping import Array

from ..checks import is_traced
from .rearrange import MOVES, rearranged, scatter_destinations
from .scalars import FOLDS, SCALAR_CALLS, Graph, Node, emit, value_of

# Past these counts of scalar operations, compiling costs more than unrolling saves.
_MOST_PER_EQUATION = 256
_MOST_PER_PROGRAM = 10_000

_ELEMENTWISE = SCALAR_CALLS | frozenset(
    """abs add add_any and ceil clamp convert_element_type div eq exp exp2 floor ge gt integer_pow
    is_finite le logistic lt max min mul ne neg not or round rsqrt select_n sign sqrt square sub
    tanh xor""".split()
)
_REDUCTIONS: dict[str, tuple[str, Callable[..., Array]]] = {
    "reduce_and": ("and", lax.bitwise_and),
    "reduce_max": ("max", lax.max),
    "reduce_min": ("min", lax.min),
    "reduce_or": ("or", lax.bitwise_or),
    "reduce_prod": ("mul", lax.mul),
    "reduce_sum": ("add", lax.add),
}
# Derivatives are taken before unrolling, so custom rules have already done their work.
CALLS = {
    "checkpoint": "jaxpr",
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "jit": "jaxpr",
    "remat2": "jaxpr",
}
SIMPLE_PRIMITIVES = _ELEMENTWISE | {*_REDUCTIONS, *MOVES, "dot_general"}


def can_unroll(program: Any) -> bool:
    return not program.effects and _program_work(program) <= _MOST_PER_PROGRAM


def is_plain(array_type: Any) -> bool:
    """Whether an array has entries, and they are numbers rather than random keys."""
    return array_type.size > 0 and not jnp.issubdtype(array_type.dtype, jax.dtypes.extended)


def run_unrolled(
    program: Any, inputs: Sequence[Array], lanes: int, vmapped: Callable[..., Any]
) -> list[Array]:
    """Evaluate a closed jaxpr on inputs in lane form."""
    outputs = _Unroller(vmapped).call(program, [_Value(whole=x) for x in inputs])
    emit(entry for output in outputs for entry in output.unassembled())
    wholes = [output.whole() for output in outputs]
    return [jnp.broadcast_to(whole, (*whole.shape[:-1], lanes)) for whole in wholes]


def _work(equation: JaxprEqn) -> int:
    sizes = [math.prod(getattr(x.aval, "shape", ())) for x in (*equation.invars, *equation.outvars)]
    if equation.primitive.name == "dot_general":
        summed = equation.params["dimension_numbers"][0][0]
        return sizes[-1] * math.prod(equation.invars[0].aval.shape[i] for i in summed)  # pyright: ignore
    return max(sizes, default=0)


def _program_work(program: Any) -> float:
    total = 0
    for equation in program.eqns:
        name = equation.primitive.name
        if name in CALLS:
            total += _program_work(equation.params[CALLS[name]])
        elif name.startswith("unvmap"):  # As in `eqx.error_if`: it must see one `vmap` over all.
            return math.inf
        elif name in _ELEMENTWISE or name in _REDUCTIONS or name == "dot_general":
            total += min(_work(equation), _MOST_PER_EQUATION)
    return total


def _as_objects(entries: np.ndarray) -> np.ndarray:
    """An object array; unlike `astype`, this keeps the dtype of each number."""
    return entries if entries.dtype == object else _objects(list(entries.flat), entries.shape)


def _objects(entries: Sequence[Any], shape: Sequence[int]) -> np.ndarray:
    return np.fromiter(entries, object, len(entries)).reshape(shape)


class _Value:
    """An array, held whole in lane form or entry by entry.

    `entries` is numeric for a constant, and otherwise holds NumPy scalars and `Node`s.
    """

    def __init__(self, whole: Array | None = None, entries: np.ndarray | None = None):
        self._whole, self._entries = whole, entries

    @staticmethod
    def constant(array: Any, dtype: Any) -> "_Value":
        if is_traced(array) or jnp.issubdtype(dtype, jax.dtypes.extended):
            return _Value(whole=array[..., None])
        return _Value(entries=np.asarray(array, dtype))

    def entries(self) -> np.ndarray:
        if self._entries is None:
            assert self._whole is not None
            *shape, lanes = self._whole.shape
            rows = self._whole.reshape((math.prod(shape), lanes) if lanes > 1 else -1)
            read = lambda i: functools.partial(lax.index_in_dim, rows, i, keepdims=False)
            self._entries = _objects([Node("read", read(i), ()) for i in range(len(rows))], shape)
        return self._entries

    def unassembled(self) -> list[Any]:
        return list(self.entries().flat) if self._whole is None else []

    def whole(self) -> Array:
        if self._whole is None:
            entries = self.entries()
            if entries.dtype != object:
                self._whole = jnp.asarray(entries[..., None])
            else:
                emit(entries.flat)
                values = [value_of(entry) for entry in entries.flat]
                lanes = max(value.size for value in values)
                rows = [lax.broadcast_in_dim(x, (1, lanes), (1,) * x.ndim) for x in values]
                self._whole = lax.concatenate(rows, 0).reshape(*entries.shape, lanes)
        return self._whole


class _Unroller:
    def __init__(self, vmapped: Callable[..., Any]):
        self.vmapped, self.graph = vmapped, Graph()

    def call(self, program: Any, inputs: Sequence[_Value]) -> list[_Value]:
        jaxpr = getattr(program, "jaxpr", program)
        values = dict(zip(jaxpr.invars, inputs, strict=True))
        for variable, array in zip(jaxpr.constvars, getattr(program, "consts", ()), strict=True):
            values[variable] = _Value.constant(array, variable.aval.dtype)

        def read(x: Any) -> _Value:
            return _Value.constant(x.val, x.aval.dtype) if hasattr(x, "val") else values[x]

        for equation in jaxpr.eqns:
            outputs = self.equation(equation, [read(x) for x in equation.invars])
            values.update(zip(equation.outvars, outputs, strict=True))
        return [read(x) for x in jaxpr.outvars]

    def equation(self, equation: JaxprEqn, inputs: list[_Value]) -> list[_Value]:
        name = equation.primitive.name
        if name in CALLS:
            return self.call(equation.params[CALLS[name]], inputs)
        if name == "platform_index":  # As in `jnp.diag`. Its branches agree; this is the CPU's.
            chosen = [p is None or "cpu" in p for p in equation.params["platforms"]].index(True)
            return [_Value.constant(chosen, np.dtype(np.int32))]
        if name == "cond" and inputs[0].entries().dtype != object:
            return self.call(equation.params["branches"][int(inputs[0].entries())], inputs[1:])
        variables = (*equation.invars, *equation.outvars)
        types: list[Any] = [variable.aval for variable in variables]
        if all(map(is_plain, types)) and _work(equation) <= _MOST_PER_EQUATION:
            outputs = self.by_entry(equation, [x.entries() for x in inputs], types)
            if outputs is not None:
                return [_Value(entries=output) for output in outputs]
        bind = functools.partial(equation.primitive.bind, **equation.params)
        wholes = self.vmapped(bind)(*(x.whole() for x in inputs))
        return [_Value(whole=whole) for whole in jax.tree.leaves(wholes)]

    def by_entry(
        self, equation: JaxprEqn, operands: list[np.ndarray], types: list[Any]
    ) -> list[np.ndarray] | None:
        primitive, params, name = equation.primitive, equation.params, equation.primitive.name
        constant, output = all(x.dtype != object for x in operands), types[-1]
        if constant and name in FOLDS:
            with np.errstate(all="ignore"):
                return [np.asarray(FOLDS[name](*operands)).astype(output.dtype)]
        if name == "convert_element_type":
            if constant:
                return [operands[0].astype(output.dtype)]
            same = types[0].dtype == output.dtype
            return operands if same else [self.convert(operands[0], output.dtype)]
        if name in _ELEMENTWISE:
            variant = str(params.get("y", params.get("rounding_method", "")))
            return [
                self.each(name + variant, functools.partial(primitive.bind, **params), *operands)
            ]
        if name in _REDUCTIONS:
            return [self.reduce(name, operands[0], params["axes"])]
        if name == "dot_general" and all(x.dtype == output.dtype for x in types):
            return [self.dot(operands[0], operands[1], params["dimension_numbers"])]
        if name == "scatter-add" and operands[1].dtype != object and output.dtype.kind == "f":
            return [self.scatter_add(equation, *operands)]
        moved = rearranged(equation, operands)
        if moved is None or constant:
            return moved
        # NumPy turns the constants that it mixes with objects into Python numbers.
        retype = lambda x: output.dtype.type(x) if isinstance(x, int | float | complex) else x
        return [_objects([retype(x) for x in array.flat], array.shape) for array in moved]

    def each(self, name: str, operation: Callable[..., Array], *operands: np.ndarray) -> np.ndarray:
        together = np.broadcast(*map(_as_objects, operands))
        return _objects([self.graph.apply(name, operation, *xs) for xs in together], together.shape)

    def convert(self, operand: np.ndarray, dtype: np.dtype) -> np.ndarray:
        cast = lambda x: lax.convert_element_type(x, dtype)
        convert = lambda x: (
            self.graph.apply(dtype.name, cast, x) if isinstance(x, Node) else x.astype(dtype)
        )
        return _objects([convert(x) for x in operand.flat], operand.shape)

    def reduce(self, name: str, operand: np.ndarray, axes: Sequence[int]) -> np.ndarray:
        moved = np.moveaxis(_as_objects(operand), tuple(axes), tuple(range(len(axes))))
        rows = moved.reshape(-1, *moved.shape[len(axes) :])
        combine = functools.partial(self.each, *_REDUCTIONS[name])
        return functools.reduce(combine, (rows[i, ...] for i in range(len(rows))))

    def dot(self, left: np.ndarray, right: np.ndarray, numbers: Any) -> np.ndarray:
        def ordered(x: np.ndarray, summed: Any, batch: Any) -> tuple[np.ndarray, int]:
            free = [axis for axis in range(x.ndim) if axis not in (*summed, *batch)]
            return x.transpose(*summed, *batch, *free), len(free)

        (left, left_free), (right, right_free) = map(ordered, (left, right), *numbers)
        shared = left.ndim - left_free
        left = np.expand_dims(left, tuple(range(left.ndim, left.ndim + right_free)))
        right = np.expand_dims(right, tuple(range(shared, shared + left_free)))
        products = self.each("mul", lax.mul, left, right)
        return self.reduce("reduce_sum", products, range(len(numbers[0][0])))

    def scatter_add(self, equation: JaxprEqn, *operands: np.ndarray) -> np.ndarray:
        operand, indices, updates = operands
        totals = list(operand.flat)
        destinations = scatter_destinations(equation, indices)
        for position, update in zip(destinations.flat, updates.flat, strict=True):
            if position >= 0:
                totals[position] = self.graph.apply("add", lax.add, totals[position], update)
        return _objects(totals, operand.shape)
