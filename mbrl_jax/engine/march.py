"""A loop that takes any number of steps between readings, differentiable in both modes.

Reverse mode keeps a checkpoint every C steps and replays the C steps after each, so its memory
is 2C states. Its loops have dynamic lengths, and no step that a lane rejected enters a gradient.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, Protocol

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Int, PyTree

from .derivatives import Perturbed, with_rules
from .whole_loop import while_loop

Mode = Literal["value", "forward", "reverse"]


class Stepper(Protocol):
    """Hashable, and pure in `args` and `carry`, which are in lane form.

    Only those floats of `carry` that have an axis besides the lanes may carry a derivative.
    """

    def for_mode(self, mode: Mode) -> "Stepper": ...

    def readings(self, args: Any) -> int: ...

    def slots(self, args: Any) -> np.ndarray:
        """The slot of each reading. They count up, and each keeps the last reading that it gets."""
        ...

    def start(self, args: Any) -> Any: ...

    def is_due(self, args: Any, carry: Any, reading: Array) -> Bool[Array, ""]:
        """Whether any lane needs a step before this reading."""
        ...

    def advance(
        self, args: Any, carry: Any, reading: Array, known: Any = None
    ) -> tuple[Any, Bool[Array, " lanes"]]:
        """The next carry, and which lanes moved.

        In reverse mode that carry is `known`, and every decision must follow it. Made afresh, one
        could differ through rounding, and the gradient would then be that of other steps.
        """
        ...

    def read(self, args: Any, carry: Any, reading: Array) -> tuple[Any, Bool[Array, " lanes"]]:
        """A pair (kept from every reading, kept in a slot), and which lanes it is valid in."""
        ...


@functools.lru_cache(maxsize=64)
def march(
    stepper: Stepper, checkpoints: int, whole: bool
) -> Callable[[PyTree], tuple[PyTree, PyTree]]:
    """The loop, as a function of `args`. In reverse mode, perturbed leaves must not be shared.

    `whole` allows its loops to be compiled as one function, on the terms in `whole_loop`.
    """
    forward = functools.partial(_march, stepper.for_mode("forward"), False)
    return with_rules(
        functools.partial(_march, stepper.for_mode("value"), whole),
        lambda call, tangents: call.jvp(forward, tangents),
        functools.partial(_pull_back, stepper, checkpoints, whole),
    )


@jax.custom_batching.custom_vmap
def any_lane(flags: Bool[Array, "..."]) -> Bool[Array, ""]:
    """`any`, also across every enclosing `vmap`, so that loops are not rewritten as selects."""
    return jnp.any(flags)


any_lane.def_vmap(lambda size, batched, flags: (any_lane(flags), False))


@jax.jit(static_argnums=(0, 1))
def _march(stepper: Stepper, whole: bool, args: PyTree) -> tuple[PyTree, PyTree]:
    read = jax.jit(lambda args, carry, reading: stepper.read(args, carry, reading)[0])

    def to_reading(state: tuple[_Tick, PyTree, PyTree]) -> tuple[_Tick, PyTree, PyTree]:
        (carry, reading), tape, kept = state
        carry = lax.while_loop(
            lambda carry: stepper.is_due(args, carry, reading),
            lambda carry: stepper.advance(args, carry, reading)[0],
            carry,
        )
        every, some = read(args, carry, reading)
        kept = _put(kept, some, pick(slots, reading))
        return _Tick(carry, reading + 1), _put(tape, every, reading), kept

    first, count = _Tick(stepper.start(args), jnp.int32(0)), stepper.readings(args)
    (every, some), slots = read.eval_shape(args, *first), stepper.slots(args)
    start = first, _blank_tape(every, count), _blank_tape(some, slots[-1] + 1)
    return while_loop(lambda state: state[0].reading < count, to_reading, start, whole=whole)[1:]


def _blank_tape(entry: PyTree, length: int) -> PyTree:
    return jax.tree.map(lambda x: jnp.zeros((length, *x.shape), x.dtype), entry)


def _put(tape: PyTree, entry: PyTree, slot: Array) -> PyTree:
    put = lambda column, x: lax.dynamic_update_index_in_dim(column, x, slot.astype(jnp.uint32), 0)
    return jax.tree.map(put, tape, entry)


def pick(tape: PyTree, slot: Array) -> PyTree:
    """The entry in one slot of each leaf. An unsigned index needs no code to wrap it."""
    take = lambda column: lax.dynamic_index_in_dim(column, slot.astype(jnp.uint32), 0, False)
    return jax.tree.map(take, tape)


class _Tick(NamedTuple):
    """A place in the flat sequence of steps and readings."""

    carry: Any
    reading: Int[Array, ""]


@dataclasses.dataclass(frozen=True)
class _Replay:
    stepper: Stepper
    args: PyTree
    slots: int

    def is_over(self, tick: _Tick) -> Array:
        return tick.reading >= self.stepper.readings(self.args)

    def skip(self, tick: _Tick, count: Array) -> _Tick:
        """The place `count` ticks on."""

        def stepping(state: tuple[_Tick, Array]) -> Array:
            return (state[1] > 0) & self.stepper.is_due(self.args, *state[0])

        def step(state: tuple[_Tick, Array]) -> tuple[_Tick, Array]:
            tick, left = state
            return _Tick(self.stepper.advance(self.args, *tick)[0], tick.reading), left - 1

        def to_reading(state: tuple[_Tick, Array]) -> tuple[_Tick, Array]:
            tick, left = lax.while_loop(stepping, step, state)
            return _Tick(tick.carry, tick.reading + (left > 0)), left - 1

        going = lambda state: (state[1] > 0) & ~self.is_over(state[0])
        return lax.while_loop(going, to_reading, (tick, count))[0]

    def record(
        self, tick: _Tick, first: Array, stride: Array, most: Array, tape: _Tick
    ) -> tuple[_Tick, Array]:
        """Tape every `stride`-th place from the `first`, and the end; count up to `most` places."""

        def keep(state: tuple[_Tick, _Tick, Array]) -> tuple[_Tick, _Tick, Array]:
            tick, tape, count = state
            tick = self.skip(tick, jnp.where(count == 0, first, stride))
            slot = jnp.minimum(count, self.slots)  # The last slot takes what does not fit.
            return tick, _put(tape, tick, slot), count + ~self.is_over(tick)

        going = lambda state: (state[2] < most) & ~self.is_over(state[0])
        return lax.while_loop(going, keep, (tick, tape, jnp.int32(0)))[1:]


def _pull_back(
    stepper: Stepper, slots: int, whole: bool, call: Perturbed, cotangent: PyTree
) -> list[Array]:
    (args,) = call.arguments
    replay, stepper = _Replay(stepper.for_mode("value"), args, slots), stepper.for_mode("reverse")
    every_bar, some_bar = cotangent
    places = stepper.slots(args)
    flowing = lambda carry: eqx.filter(carry, lambda x: x.ndim > 1 and x.dtype.kind == "f")
    where = lambda lanes, new, old: jax.tree.map(lambda a, b: jnp.where(lanes, a, b), new, old)
    add = functools.partial(jax.tree.map, jnp.add)

    def linearize(method: Callable[..., Any], tick: _Tick, keep: Callable[..., Any]) -> Any:
        def function(leaves: list[Array], flow: PyTree) -> tuple[PyTree, Array]:
            carry = eqx.combine(flow, tick.carry)
            output, lanes = method(*call.with_leaves(leaves), carry, tick.reading)
            return keep(output), lanes

        return jax.vjp(function, call.leaves, flowing(tick.carry), has_aux=True)[1:]

    # Lanes that did not take part may hold NaN. Selecting, unlike multiplying, drops it.
    def undo_step(tick: _Tick, following: _Tick, bars: PyTree) -> PyTree:
        advance = functools.partial(stepper.advance, known=following.carry)
        pull, moved = linearize(advance, tick, flowing)
        leaves_bar, flow_bar = pull(bars[1])
        return where(moved, (add(bars[0], leaves_bar), flow_bar), bars)

    def undo_reading(tick: _Tick, following: _Tick, bars: PyTree) -> PyTree:
        pull, valid = linearize(stepper.read, tick, lambda output: output)
        place, is_kept = pick((places, np.diff(places, append=-1) != 0), tick.reading)
        kept_bar = jax.tree.map(lambda bar: jnp.where(is_kept, bar, 0.0), pick(some_bar, place))
        return where(valid, add(bars, pull((pick(every_bar, tick.reading), kept_bar))), bars)

    # The first pass lays the checkpoints, and each later one undoes a block. They share one copy
    # of the code, so that a replay rounds as the first pass did and ends on the next checkpoint.
    def one_pass(state: tuple[Array, PyTree, _Tick, _Tick]) -> tuple[Array, PyTree, _Tick, _Tick]:
        blocks_left, bars, checkpoints, tape = state
        is_first, block = blocks_left < 0, jnp.maximum(blocks_left - 1, 0)
        # With more blocks than slots, the later ones are reached from the last checkpoint.
        slot = jnp.minimum(block, slots - 1)
        stride, most = jnp.where(is_first, slots, 1), jnp.where(is_first, 2**31 - 1, slots + 1)
        tape, count = replay.record(
            pick(checkpoints, slot), (block - slot) * slots, stride, most, tape
        )
        ticks = jnp.where(is_first, 0, jnp.minimum(count, slots))

        def undo(back: Array, bars: PyTree) -> PyTree:
            tick, following = pick(tape, ticks - 1 - back), pick(tape, ticks - back)
            is_step = stepper.is_due(args, *tick)
            return lax.cond(is_step, undo_step, undo_reading, tick, following, bars)

        bars = lax.fori_loop(jnp.int32(0), ticks, undo, bars)
        checkpoints = lax.cond(is_first, lambda: tape, lambda: checkpoints)
        return jnp.where(is_first, count, block), bars, checkpoints, tape

    first = _Tick(stepper.start(args), jnp.int32(0))
    blank = _blank_tape(first, slots + 1)
    bars = jax.tree.map(jnp.zeros_like, (call.leaves, flowing(first.carry)))
    start = jnp.int32(-1), bars, _put(blank, first, jnp.int32(0)), blank
    leaves_bar, flow_bar = while_loop(lambda s: s[0] != 0, one_pass, start, whole=whole)[1]
    return add(leaves_bar, call.vjp(lambda args: flowing(stepper.start(args)), flow_bar))
