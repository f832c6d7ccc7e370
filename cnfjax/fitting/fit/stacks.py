"""Networks that train together, along a stacked axis: on threads, an accelerator or a mesh."""

import functools
import itertools
import operator
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jax.experimental.multihost_utils import process_allgather
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as Spec

from cnfjax.arrays import Floats
from cnfjax.fitting.fit.budget import MEMBERS
from cnfjax.fitting.fit.folds import Fold
from cnfjax.fitting.fit.objective import Objective
from cnfjax.fitting.fit.training import Blueprint, Checkpoint, State, take_round
from cnfjax.kernel import sharded
from cnfjax.models import Core
from cnfjax.numerics import namespace
from cnfjax.progress import Track

_ROUNDS = 40
_MAX_ROWS_PER_ROUND = 2**22
# An accelerator takes a step of this many networks in about the time of one.
_WIDTH = MEMBERS
_LARGE_BATCH = 256
# A step is some hundred small loops. These settings compile it three times as fast, and only with a
# large batch does it run slower. Later versions of XLA have one code generator, and no such option.
_QUICK_ON_A_CPU = {"xla_backend_optimization_level": 1, "xla_cpu_parallel_codegen_split_count": 1}
_QUICK_ON_A_CPU |= {"xla_llvm_disable_expensive_passes": True, "xla_cpu_multi_thread_eigen": False}
if jax.__version_info__ < (0, 11):
    _QUICK_ON_A_CPU["xla_cpu_use_fusion_emitters"] = False


class Member(NamedTuple):
    """A network that is yet to train."""

    blueprint: Blueprint
    state: State
    fold: Fold
    seed: np.uint32


class Run(NamedTuple):
    """
    Attributes:
        best: The checkpoint to keep.
        history: For each round, the steps so far and the root mean loss in training and held out.
    """

    best: Checkpoint
    history: Floats
    fold: Fold


def read_mesh(mesh: Any, batch_size: int) -> Mesh | None:
    """With automatic axes, whatever the user's."""
    mesh = sharded.read_mesh(mesh, ())
    if mesh is None:
        return None
    shares = mesh.size // mesh.axis_sizes[0]
    if batch_size % shares:
        raise ValueError(
            f"The axes of mesh after the first split each batch {shares} ways, so pass a "
            f"batch_size that is a multiple of that, not {batch_size}."
        )
    return Mesh(mesh.devices, mesh.axis_names, (AxisType.Auto,) * len(mesh.axis_names))


def train(
    members: list[Member],
    objective: Objective,
    steps: int,
    batch_size: int,
    mesh: Mesh | None,
    track: Track,
    stage: str,
) -> tuple[list[Run | None], bool]:
    """Each one's run, and whether an interrupt cut them short. A run of no steps is `None`."""
    rounds = min(steps, max(_ROUNDS, -(-steps * batch_size // _MAX_ROWS_PER_ROUND)))
    ends = [0, *(steps * index // rounds for index in range(rounds + 1))]
    # Like numbers of steps compile once.
    fewest_batches = min(256, -(-_MAX_ROWS_PER_ROUND // batch_size))
    shape = max(fewest_batches, 1 << (-(-steps // rounds) - 1).bit_length()), batch_size

    # A step is too small for XLA to spread over the cores of a CPU, so each takes whole networks.
    (device,) = objective.values.devices()
    devices = 1 if mesh is None else mesh.axis_sizes[0]
    width = devices * (1 if device.platform == "cpu" else -(-_WIDTH // devices))
    threads = os.cpu_count() if mesh is None and device.platform == "cpu" else 1
    everywhere = device if mesh is None else NamedSharding(mesh, Spec())
    objective = jax.device_put(objective if mesh is None else jax.device_get(objective), everywhere)

    alike: dict[Blueprint, list[int]] = {}
    for index, member in enumerate(members):
        alike.setdefault(member.blueprint, []).append(index)
    # Different architectures come first, so that no thread waits for another to compile.
    starts = range(0, len(members), width)
    groups = [group for i in starts for part in alike.values() if (group := part[i : i + width])]
    stacks = [_Stack([members[i] for i in g], width, objective, shape, mesh) for g in groups]
    interrupted = False
    try:
        with ThreadPoolExecutor(threads) as pool:
            for span in track(list(itertools.pairwise(ends)), stage):
                list(pool.map(operator.methodcaller("advance", *span, steps), stacks))
    except KeyboardInterrupt:
        interrupted = True
    runs = {
        index: run
        for group, stack in zip(groups, stacks, strict=True)
        for index, run in zip(group, stack.runs(), strict=False)
    }
    return [runs.get(index) for index in range(len(members))], interrupted


class _Stack:
    """Members of one architecture, repeated up to a fixed width so that it compiles once."""

    def __init__(
        self,
        members: list[Member],
        width: int,
        objective: Objective,
        shape: tuple[int, int],
        mesh: Mesh | None,
    ) -> None:
        self.members = members
        self.objective = objective
        self.shape = shape
        self.mesh = mesh
        filled = [member[1:] for member in itertools.islice(itertools.cycle(members), width)]
        place = objective.values.sharding if mesh is None else _sharding(mesh)
        stacked = jax.tree.map(lambda *leaves: namespace(*leaves).stack(leaves), *filled)
        self.state, self.folds, self.seeds = jax.device_put(stacked, place)
        self.records: list[tuple[int, Array]] = []
        self.has_x64 = jax.enable_x64.value
        device: Any = next(iter(place.device_set))
        is_small = device.platform == "cpu" and shape[1] < _LARGE_BATCH
        self.draw, self.take = (compiled(f, is_small, (0, 1)) for f in (_batches, _take_round))

    def advance(self, first: int, last: int, total: int) -> None:
        # Waiting for the round before the last leaves an accelerator one to work on.
        if len(self.records) > 1 and self._fetch(self.records[-2][1])[:, 2].all():
            return
        self.state, _, record = self._round(self.state, first, last, total)
        self.records.append((last, record))

    def runs(self) -> Iterator[Run]:
        if len(self.records) < 2:
            return
        steps, records = zip(*self.records[1:], strict=True)
        best = self.state.best
        _, cores, _ = self._round(self.state._replace(flat=best.core), 0, 0, 1)
        best, records = self._fetch((best._replace(core=cores), records))
        for index, member in enumerate(self.members):
            history = np.column_stack([steps, np.array(records, np.float64)[:, index]])
            count = 1 + np.count_nonzero(history[:, 3] == 0)
            core, *errors = jax.tree.map(operator.itemgetter(index), best)
            yield Run(Checkpoint(core, *map(float, errors)), history[:count, :3], member.fold)

    def _round(self, state: State, *counts: int) -> tuple[State, Core, Array]:
        steps = np.array(counts, np.int32)
        # A thread inherits no settings, and optax relies on implicit promotion.
        promotion = jax.numpy_dtype_promotion("standard")
        with jax.enable_x64(self.has_x64), promotion, jax.set_mesh(None):
            batches = self.draw(self.shape, self.mesh, self.folds, self.seeds, steps)
            blueprint = self.members[0].blueprint
            return self.take(
                blueprint, self.mesh, self.objective, steps, state, self.folds, batches
            )

    def _fetch(self, tree: Any) -> Any:
        """With a mesh, some of it may be on other hosts."""
        return jax.device_get(tree) if self.mesh is None else process_allgather(tree, tiled=True)


@functools.cache
def compiled(function: Callable[..., Any], is_small: bool, static: tuple[int, ...] = ()) -> Any:
    options = _QUICK_ON_A_CPU if is_small else None
    return jax.jit(function, static_argnums=static, compiler_options=options)


def _sharding(mesh: Mesh, *others: Any) -> NamedSharding:
    return NamedSharding(mesh, Spec(mesh.axis_names[0], *others))


def _batches(
    shape: tuple[int, int], mesh: Mesh | None, folds: Fold, seeds: Array, steps: Array
) -> Array:
    """Apart from the round, this compiles once for all the architectures."""

    def draw(fold: Fold, seed: Array) -> Array:
        return fold.batches(jax.random.key(seed + steps[0].astype(seed.dtype)), shape)

    batches = jax.vmap(draw)(folds, seeds)
    if mesh is None:
        return batches
    return jax.lax.with_sharding_constraint(batches, _sharding(mesh, None, mesh.axis_names[1:]))


def _take_round(
    blueprint: Blueprint, mesh: Mesh | None, objective: Objective, steps: Array, *stacked: Any
) -> tuple[State, Core, Array]:
    one_round = functools.partial(take_round, blueprint, objective, steps)
    if len(stacked[-1]) == 1:
        # `vmap` would trace it all again.
        found = one_round(*jax.tree.map(lambda leaf: leaf[0], stacked))
        found = jax.tree.map(lambda leaf: leaf[None], found)
    else:
        found = jax.vmap(one_round)(*stacked)
    return found if mesh is None else jax.lax.with_sharding_constraint(found, _sharding(mesh))
