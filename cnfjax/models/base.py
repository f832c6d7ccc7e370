"""What every model is, a frame around a convex core, and what a core must say about itself."""

import abc
from collections.abc import Callable
from typing import Any, Self

import equinox as eqx
import jax
from jax import Array
from jax.typing import ArrayLike

from cnfjax.models.affine_map import AffineMap
from cnfjax.models.frame import Frame
from cnfjax.models.lipschitz.bounds import tight_bound
from cnfjax.models.lipschitz.slope_sets import SlopeSet
from cnfjax.models.ops import Ops, T
from cnfjax.models.ranges import admissible
from cnfjax.models.values import AxisRecession, Recession, Search, Values, dense_search
from cnfjax.numerics import in_batches

NEEDS_CONTEXT = (
    "model takes a context. Call `model(x, context)`, or pass on `model.at(context)`, which is an "
    "ordinary model."
)


class Operators:
    """The functions behind `model(x)`, `.at`, `+` and `*`.

    They need every kind of model, so `evaluation.py` and `algebra.py` supply them.
    """

    apply: Callable[..., Any]
    at: Callable[["Model", Any], "Model"]
    plus: Callable[["Model", Any], "Model"]
    times: Callable[["Model", Any], "Model"]


class Model(eqx.Module):
    """The base class of every model and of raw parameters: a pytree that is called on elements.

    `f + g`, `f + 3.0`, `2.0 * f`, `f / 2.0` and `-f` are models too. A result that would be
    neither convex nor concave is an error. Constructors check no values, because JAX calls them
    with tracers and placeholders. `.at` fixes the context of a partly convex model.

    Attributes:
        element_shape: The shape of one input.
    """

    @property
    @abc.abstractmethod
    def element_shape(self) -> tuple[int, ...]: ...

    @property
    @abc.abstractmethod
    def convex_core(self) -> "Core":
        """The convex function that `frame` surrounds."""

    @property
    def frame(self) -> Frame:
        return Frame.identity(self.element_shape)

    def constrained(self) -> "Model":
        """With admissible arrays in place of any raw parameters."""
        return self

    @property
    def context_frame(self) -> Frame | None:
        """The shape, origin and names of a context, if it takes one."""
        return None

    def given(self, context: Array) -> "Model":
        """`at`, for a flat context less its origin."""
        raise NotImplementedError

    def core_values(self, x: Array, contexts: Array) -> Array:
        """Evaluate the convex core at `x[i]`, with the centred context `contexts[i]`."""
        return row_by_row(lambda context: self.given(context).convex_core, x, contexts)

    def at(self, context: ArrayLike) -> "Model":
        """A partly convex model at one context: an ordinary model, with the stated shape.

        It is pure, so `vmap` over contexts and `grad` in the context work.
        """
        return Operators.at(self, context)

    def __call__(self, x: ArrayLike, context: ArrayLike | None = None) -> Any:
        return Operators.apply(self, x, context=context)

    # Equinox would wrap each method in a pytree, which takes longer than a small model's formula.
    __getattribute__ = object.__getattribute__

    # Without this, NumPy would take a model for an entry of an array.
    __array_ufunc__ = None

    def __add__(self, other: "Model | ArrayLike") -> "Model":
        return Operators.plus(self, other)

    def __mul__(self, factor: ArrayLike) -> "Model":
        return Operators.times(self, factor)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> "Model":
        return self * -1

    def __sub__(self, other: Any) -> "Model":
        return self + -1 * other

    def __rsub__(self, other: ArrayLike) -> "Model":
        return -self + other

    def __truediv__(self, divisor: Any) -> "Model":
        return self * (1 / divisor)

    def __hash__(self) -> int:
        # `jax.jit(model)` hashes its function, and arrays cannot be hashed by value.
        return id(self)

    def __eq__(self, other: object) -> bool:
        # JAX's caches compare functions while tracing, where comparing arrays would fail.
        return self is other


class Core(Model):
    """A convex function that reads its input only through affine functions.

    The methods take flat elements, of length d. Fields declare their ranges with the
    metadata in `ranges.py`, and `interop/schema.py` gives the kind its name in files.
    """

    @abc.abstractmethod
    def lower(self, ops: Ops[T], x: T) -> T:
        """The function, written in `ops`, as a vector of one entry."""

    @abc.abstractmethod
    def planes(self) -> tuple[Array, Array]:
        """The slopes (n, d) and the intercepts (n,) of the affine functions that it reads."""

    @abc.abstractmethod
    def precompose(self, change: AffineMap) -> Self:
        """`x -> change.scale * self(A x + change.shift)`."""

    @abc.abstractmethod
    def add_affine(self, slope: Array | None, constant: Any = 0.0) -> "Core":
        """`x -> self(x) + slope . x + constant`."""

    @abc.abstractmethod
    def slope_set(self, tight: bool) -> SlopeSet:
        """A set that holds every subgradient; unless `tight`, one cheap enough to train with."""

    @property
    @abc.abstractmethod
    def width(self) -> int:
        """About how many numbers an evaluation holds at once, for each row."""

    @property
    def is_one_table(self) -> bool:
        """Whether evaluating it is one call of `max_affine`, which can share out its own work."""
        return False

    @property
    def convex_core(self) -> "Core":
        return admissible(self)

    def evaluate(self, x: Array, search: Search = dense_search) -> Array:
        """The values at rows shaped (n, d)."""
        return in_batches(lambda rows: self.lower(Values(search), rows.T)[0], x, self.width)

    def recession(self, x: Array) -> Array:
        """`lim self(s x) / s` as `s` grows, which is the largest `slope . x` of any subgradient."""
        return self.lower(Recession(), x.T)[0]

    def slope_range(self) -> tuple[Array, Array]:
        """The infimum and the supremum of each partial derivative, both shaped (d,)."""
        down, up = self.lower(AxisRecession(), None).reshape(2, -1)  # type: ignore[misc]
        return -down, up

    def lipschitz_bound(self) -> Array:
        return tight_bound(self)


def split(model: Model) -> tuple[Frame, Core]:
    return model.frame, model.convex_core


def row_by_row(core_at: Callable[[Array], Core], x: Array, contexts: Array) -> Array:
    return jax.vmap(lambda row, context: core_at(context).evaluate(row[None])[0])(x, contexts)


def require_model(model: object, name: str = "model") -> None:
    if not isinstance(model, Model):
        raise ValueError(
            f"{name} must be a cnfjax model, not a {type(model).__name__}. "
            "Drivers such as `reconstruct` return a pair: model, report."
        )
