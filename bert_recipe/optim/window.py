"""A window's sums of gradients, and the passes over all tensors that close the window."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import tensorflow as tf

from bert_recipe.distributed.world import World
from bert_recipe.optim.rule import Parameter, Rule, Scalars, Slots, zeros_like

Gradients = Sequence[tf.Tensor]

# On its own, a smaller tensor would need thousands of updates to win back its compilation.
_SMALLEST_COMPILED_TENSOR = 1 << 16


class _Programs(NamedTuple):
    norm: Callable[..., tf.Tensor]
    update: Callable[..., None]
    prepare: Callable[..., tf.Tensor]


def times(gradients: Gradients, factor: tf.Tensor) -> Gradients:
    return [gradient * tf.cast(factor, gradient.dtype) for gradient in gradients]


def deal_out(costs: Sequence[float], ranks: int) -> list[list[int]]:
    """Each rank's items. The costliest comes first, and each goes to the rank that has least so far."""
    hands: list[list[int]] = [[] for _ in range(ranks)]
    loads = [0.0] * ranks
    for index in sorted((index for index, cost in enumerate(costs) if cost), key=lambda index: -costs[index]):
        rank = loads.index(min(loads))
        hands[rank].append(index)
        loads[rank] += costs[index]
    return hands


class FusedPasses:
    """State comes in as arguments, so groups with the same shapes share one compilation."""

    def __init__(
        self,
        optimizer: Rule,
        clip_gradient: float | None,
        group_size: int | None,
        jit_compile: bool,
        replicas: World,
    ) -> None:
        self._replicas = replicas
        self._optimizer = optimizer
        self._clip_gradient = clip_gradient
        bodies = self._sum_squares, self._apply, self._prepare
        compiled = _Programs(*(tf.function(body, jit_compile=True, autograph=False) for body in bodies))
        # Inlined, a function would be optimised again for each tensor.
        uninlined = tf.function(autograph=False, experimental_attributes={"_noinline": True})
        plain = _Programs(*map(uninlined, bodies))
        self._prepare_one = (compiled if jit_compile else plain).prepare

        sizes = [parameter.master.shape.num_elements() for parameter in optimizer.parameters]
        step = group_size or len(sizes)
        self._groups = []
        for start in range(0, len(sizes), step):
            gains = step > 1 or sizes[start] >= _SMALLEST_COMPILED_TENSOR
            self._groups.append((slice(start, start + step), compiled if jit_compile and gains else plain))
        self._compiles_all = [run for _, run in self._groups] == [compiled]

    def squared_norm(self, gradients: Gradients, unscaling: tf.Tensor) -> tf.Tensor:
        return tf.add_n([run.norm(gradients[group], unscaling) for group, run in self._groups])

    @property
    def is_one_program(self) -> bool:
        """Whether `slots` and `update` hold no collective, and are compiled as a whole."""
        shares_work = self._replicas.size > 1 and any(
            map(self._optimizer.preparation_cost, self._all_slots())
        )
        return self._compiles_all and not shares_work

    def slots(self, gradients: Gradients, unscaling: tf.Tensor, clipping: tf.Tensor) -> list[Slots]:
        """Each weight's state, with the work that the ranks share done."""
        slots = self._all_slots()
        if self._replicas.size > 1:
            return self._with_shared_work(slots, gradients, unscaling, clipping)
        return slots

    def update(
        self,
        slots: Sequence[Slots],
        sums: Sequence[tf.Variable],
        unscaling: tf.Tensor,
        clipping: tf.Tensor,
        scalars: Scalars,
        present: tf.Tensor,
    ) -> None:
        """Applies the `sums` that are `present`, and clears all of them."""
        flags = tf.unstack(present)
        for group, run in self._groups:
            run.update(slots[group], sums[group], flags[group], unscaling, clipping, scalars)

    def _all_slots(self) -> list[Slots]:
        return [self._optimizer.slots(parameter) for parameter in self._optimizer.parameters]

    def _with_shared_work(
        self, slots: Sequence[Slots], gradients: Gradients, unscaling: tf.Tensor, clipping: tf.Tensor
    ) -> list[Slots]:
        """Each rank prepares some of the weights, and all gather the results."""
        world, slots = self._replicas, list(slots)
        hands = deal_out([self._optimizer.preparation_cost(one) for one in slots], world.size)
        if dealt := [index for hand in hands for index in hand]:
            dtype = slots[dealt[0]].master.dtype
            mine = (self._prepare_one(slots[i], gradients[i], unscaling, clipping) for i in hands[world.rank])
            flat = tf.concat(
                [tf.zeros(0, dtype), *(tf.cast(tf.reshape(one, [-1]), dtype) for one in mine)], 0
            )
            pieces = tf.split(
                world.concatenate(flat, "prepared"), [gradients[i].shape.num_elements() for i in dealt]
            )
            for index, piece in zip(dealt, pieces, strict=True):
                prepared = tf.cast(tf.reshape(piece, gradients[index].shape), gradients[index].dtype)
                slots[index] = slots[index]._replace(prepared=prepared)
        return slots

    def _prepare(
        self, slots: Slots, gradient: tf.Tensor, unscaling: tf.Tensor, clipping: tf.Tensor
    ) -> tf.Tensor:
        return self._optimizer.prepare(times(self._unscale([gradient], unscaling), clipping)[0], slots)

    def _unscale(self, gradients: Gradients, unscaling: tf.Tensor) -> Gradients:
        gradients = times(gradients, unscaling)
        if limit := self._clip_gradient:
            # An overflow must survive the clipping, to be seen by the vote.
            return [tf.where(tf.math.is_finite(g), tf.clip_by_value(g, -limit, limit), g) for g in gradients]
        return gradients

    def _sum_squares(self, gradients: Gradients, unscaling: tf.Tensor) -> tf.Tensor:
        sums = (tf.reduce_sum(tf.square(gradient)) for gradient in self._unscale(gradients, unscaling))
        return tf.add_n([tf.cast(total, tf.float32) for total in sums])

    def _apply(
        self,
        slots: Sequence[Slots],
        sums: Sequence[tf.Variable],
        present: Sequence[tf.Tensor],
        unscaling: tf.Tensor,
        clipping: tf.Tensor,
        scalars: Scalars,
    ) -> None:
        gradients = times(self._unscale(sums, unscaling), clipping)
        for one, gradient, is_present in zip(slots, gradients, present, strict=True):
            self._optimizer.update(one, gradient, scalars, is_present)
        for total in sums:
            total.assign(tf.zeros(total.shape, total.dtype), read_value=False)


class Window:
    """The gradients since the last update. It is not a `tf.Module`, which keeps it out of checkpoints."""

    def __init__(self, parameters: Sequence[Parameter]) -> None:
        self.sums = [zeros_like(parameter.master, f"{parameter.path}/accum") for parameter in parameters]
        self.micro_batches = tf.Variable(0, dtype=tf.int64, trainable=False, name="local_step")
        # True for a parameter that no micro-batch has given a gradient.
        self.untouched = tf.Variable(tf.ones([len(parameters)], tf.bool), trainable=False, name="untouched")

    def add(self, gradients: Sequence[tf.Tensor], weight: tf.Tensor) -> None:
        for total, gradient in zip(self.sums, gradients, strict=True):
            total.assign_add(tf.cast(weight, total.dtype) * gradient, read_value=False)

    def count(self, missing: tf.Tensor) -> None:
        self.untouched.assign(self.untouched & missing)
        self.micro_batches.assign_add(1)

    def restart_count(self) -> None:
        self.untouched.assign(tf.ones(self.untouched.shape, tf.bool))
        self.micro_batches.assign(0)
