"""The report of `fit`."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from cnfjax.arrays import Floats, Indices


class History(NamedTuple):
    """A network's training, checked 40 times, or more if it is very long.

    With the default loss, errors are root mean squares in the units of `y`. `gradients=` adds a
    term to them, and another loss replaces them by the root of its mean, on a like scale.

    Attributes:
        steps: How many had been taken.
        training: The error on the batches since the last check.
        held_out: The error on the held-out samples.
    """

    steps: Indices
    training: Floats
    held_out: Floats


@dataclass(frozen=True, kw_only=True)
class FitReport:
    """The second result of `fit`. Printing it gives a summary.

    Without `y`, its errors are those of the partial derivatives.

    Attributes:
        rmse: Weighted root mean square error on the samples, of the model as returned.
        max_error: The largest such error.
        held_out_rmse: An estimate of the error on new samples, noise included: that of each
            network on the rows that it did not train on. Averaging the networks usually does
            better. NaN below five distinct points, where nothing is held out. With a context, it
            is the error at new contexts, if there are five or more.
        lipschitz: A proven bound on the model's Lipschitz constant, `lipschitz_bound(model)`.
            With a context, it is what the stated shape gives for all contexts, or infinity.
        lipschitz_lower: A slope that the model reaches, from `lipschitz_lower_bound`; with a
            context, at the mean one.
        converged: False if training blew up or was interrupted, or was still gaining fast when
            its steps ran out.
        history: The errors by step of the network with the least held-out error.
        distinct_samples: How many there were.
        dimension: The dimension of the affine subspace that the samples span.
        residual: The largest distance of a sample from it, in the norm of the space.
        networks: How many networks the model averages.
        order: If it is `local`, the order of the derivatives that its density reads.
        has_global_part: Whether it has a network of the whole input, alone or beside an integral.
    """

    rmse: float
    max_error: float
    held_out_rmse: float
    lipschitz: float
    lipschitz_lower: float
    converged: bool
    history: History = field(repr=False)
    distinct_samples: int
    dimension: int
    residual: float
    networks: int
    order: int | None = None
    has_global_part: bool = True

    @property
    def local(self) -> bool:
        """Whether the model holds the integral of a density."""
        return self.order is not None

    def __str__(self) -> str:
        networks = "one network" if self.networks == 1 else f"{self.networks} averaged networks"
        held_out = "none" if math.isnan(self.held_out_rmse) else f"RMSE {self.held_out_rmse:.3g}"
        lines = [
            f"Fit of {networks} to {self.distinct_samples:,} distinct samples",
            f"  error on the samples  RMSE {self.rmse:.3g}, largest {self.max_error:.3g}",
            f"  held out              {held_out}",
            f"  Lipschitz constant    between {self.lipschitz_lower:.6g} and {self.lipschitz:.6g}",
            f"  subspace              d = {self.dimension}, residual {self.residual:.3g}",
            f"  converged             {'yes' if self.converged else 'NO'}",
        ]
        if self.local:
            rest = ", plus a global part" if self.has_global_part else ""
            lines.insert(1, f"  local                 a density of order {self.order}{rest}")
        return "\n".join(lines)
