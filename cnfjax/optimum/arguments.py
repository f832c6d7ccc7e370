"""The linear cost and the feasible set, from the user's arguments."""

from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from cnfjax.arguments import finite_array, for_each_entry
from cnfjax.arrays import Floats
from cnfjax.labels import in_column_order
from cnfjax.models.constraints import read_domain
from cnfjax.models.domain import Domain
from cnfjax.models.frame import Frame
from cnfjax.precision import is_on_host
from cnfjax.solvers.region import Region


def read_vector(name: str, value: Any, element: tuple[int, ...], columns: Any) -> Floats:
    return finite_array(
        name, for_each_entry(name, in_column_order(name, value, columns), 0, element)
    )


def read_integrality(integrality: Any, element: tuple[int, ...], columns: Any) -> NDArray[np.bool_]:
    kinds = read_vector("integrality", integrality, element, columns)
    if not np.isin(kinds, (0, 1)).all():
        raise ValueError(
            "integrality must be 1 for a whole entry and 0 for a continuous one. For one that is "
            "either zero or between two bounds, add a whole entry that switches it on."
        )
    return np.asarray(kinds == 1)


def read_region(
    element: tuple[int, ...], columns: Any, box: Any, below: Any, equal: Any
) -> Region | None:
    """Read `(lower, upper)`, `(A_ub, b_ub)` and `(A_eq, b_eq)`; `None` if the box is empty."""
    frame = Frame.identity(element)._replace(columns=columns)
    return read_constraints(frame, box, below, equal).region(frame.size)


def read_constraints(frame: Frame, box: Any, below: Any, equal: Any) -> Domain:
    """Read them on the host, where the values of JAX's arrays are checked too."""
    if not is_on_host((box, below, equal)):
        box, below, equal = jax.tree.map(
            lambda a: np.asarray(a) if isinstance(a, jax.Array) else a, (box, below, equal)
        )
    return read_domain(frame, box, below, equal)
