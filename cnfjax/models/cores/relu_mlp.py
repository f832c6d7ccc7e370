"""`from_directions` as two sparse ReLU networks: one for its maximum, one for its minimum."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike
from scipy import sparse

from cnfjax.kernel import as_floats
from cnfjax.models.cores.max_affine import MaxAffine, read_formula
from cnfjax.models.values import DENSE, Search
from cnfjax.numerics import contract, flatten, in_batches

# max(a, b) = relu(a - b) + relu(b) - relu(-b), and a = relu(a) - relu(-a) for an odd one out.
_PAIR = [[1, -1], [0, 1], [0, -1]], [[1, 1, -1]]
_SINGLE = [[1], [-1]], [[1, -1]]


class ExtremumMLP(eqx.Module):
    """A ReLU network, with zero biases, for the maximum or minimum of its inputs.

    It plays a knockout tournament, one round a layer. Its weights follow from `inputs` alone, so
    they are no leaves. Some are negative: the maximum is convex, but it is not a CNF. It has sparse
    `.matrices`, a `.size`, a `.width` and a `.depth`.

    Attributes:
        inputs: How many numbers it takes, along the last axis.
        minimum: Whether it finds the least of them.
    """

    inputs: int = eqx.field(static=True)
    minimum: bool = eqx.field(default=False, static=True)

    @property
    def matrices(self) -> list[sparse.csr_array]:
        """The weights of each layer. A ReLU follows all but the last."""
        return [matrix.copy() for matrix in _matrices(self.inputs, self.minimum)]

    @property
    def size(self) -> int:
        """The number of nonzero weights: at most `16 * inputs`."""
        return sum(matrix.nnz for matrix in self.matrices)

    @property
    def width(self) -> int:
        """That of the widest hidden layer: at most `3 * inputs`."""
        return max((matrix.shape[0] for matrix in self.matrices[:-1]), default=0)

    @property
    def depth(self) -> int:
        """The number of affine layers, `ceil(log2(inputs)) + 1`."""
        return len(self.matrices)

    def __call__(self, values: ArrayLike) -> Array:
        (values,) = as_floats(values=values)
        if values.shape[-1:] != (self.inputs,):
            raise ValueError(f"values is shaped {values.shape}, not (..., {self.inputs}).")
        hidden = values.reshape(-1, self.inputs).T
        for index, matrix in enumerate(self.matrices):
            hidden, entries = jax.nn.relu(hidden) if index else hidden, matrix.tocoo()
            terms = entries.data.astype(hidden.dtype)[:, None] * hidden[entries.col]
            hidden = jax.ops.segment_sum(
                terms, entries.row, matrix.shape[0], indices_are_sorted=True
            )
        return hidden.reshape(values.shape[:-1])


@functools.lru_cache(maxsize=4)
def _matrices(inputs: int, minimum: bool) -> list[sparse.csr_array]:
    sign, matrices = -1 if minimum else 1, []
    winners = sign * sparse.eye_array(inputs, dtype=np.int8)
    while (count := winners.shape[0]) > 1:
        units, readout = (
            sparse.block_diag(
                [sparse.kron(sparse.eye_array(count // 2), pair, "csr"), *[single] * (count % 2)]
            )
            for pair, single in zip(_PAIR, _SINGLE, strict=True)
        )
        matrices.append(sparse.csr_array(units @ winners))
        winners = readout
    matrices.append(sparse.csr_array(sign * winners))
    for matrix in matrices:
        matrix.eliminate_zeros()
    return matrices


class ReluMLP(MaxAffine):
    """`x -> maximum(slopes @ x + intercepts)`, whose intercepts `minimum` found.

    Attributes:
        maximum: The network over the M directions.
        minimum: The network over the N samples.
    """

    maximum: ExtremumMLP
    minimum: ExtremumMLP

    @property
    def is_one_table(self) -> bool:
        return False

    def evaluate(self, x: Array, search: Search = DENSE) -> Array:
        def forward(rows: Array) -> Array:
            planes = contract("bd,md->bm", rows, flatten(self.slopes)) + self.intercepts[None]
            # Where a ReLU's input is zero, the network's own derivative is no subgradient.
            winner = jnp.take_along_axis(planes, planes.argmax(1)[:, None], 1)[:, 0]
            return lax.stop_gradient(self.maximum(planes)) + (winner - lax.stop_gradient(winner))

        return in_batches(forward, x, 4 * len(self.slopes))


def to_relu_mlp(directions: ArrayLike, x: ArrayLike, y: ArrayLike) -> ReluMLP:
    """Two ReLU networks, which compute what `from_directions` does, up to rounding.

    Returns:
        A model whose `maximum` and `minimum` are callable, and have `matrices` in SciPy's sparse
        format, a `size`, a `width` and a `depth`. `from_directions` is far faster.

    Examples:
        >>> from cnfjax import to_relu_mlp
        >>> model = to_relu_mlp([-1.0, 1.0], [-2.0, 0.0, 2.0], [2.0, 0.0, 2.0])
        >>> float(model(-0.5)), model.minimum.depth
        (0.5, 3)
    """
    directions, points, values = read_formula(directions, x, y)
    minimum = ExtremumMLP(len(points), minimum=True)
    intercepts = _intercepts(minimum, flatten(directions), points, values)
    return ReluMLP(directions, intercepts, ExtremumMLP(len(directions)), minimum)


@eqx.filter_jit
def _intercepts(minimum: ExtremumMLP, directions: Array, points: Array, values: Array) -> Array:
    def lowest(rows: Array) -> Array:
        return minimum(values[None] - contract("md,nd->mn", rows, points))

    return in_batches(lowest, directions, 4 * len(points))
