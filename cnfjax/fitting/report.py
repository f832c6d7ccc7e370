"""What a driver says about the model that it made."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from cnfjax.arrays import Floats, Indices


@dataclass(frozen=True, kw_only=True)
class ReconstructionReport:
    """The second result of `reconstruct`. Printing it gives a summary.

    Attributes:
        rmse: Root mean square error on the samples, of the model as returned.
        max_error: The largest such error. Neither says how good the model is between samples.
        repair: How far a value was lowered, at most, because noise left the data not quite convex.
        lipschitz: The stated bound; or else the smallest constant that the data allows.
        lipschitz_estimated: True in the latter case. The function's own constant may be larger.
        model_lipschitz: A proven bound for the model, `lipschitz_bound(model)`.
        converged: Whether the errors are within what was asked for, rounding aside. With
            `directions` or `alpha`, and no `tolerance`, nothing is asked.
        distinct_samples: How many there were.
        dimension: That of V_d, the subspace that was found for the samples.
        residual: The largest distance of a sample from it, in the norm of the space.
        planes: How many planes the model has.
    """

    rmse: float
    max_error: float
    lipschitz: float
    lipschitz_estimated: bool
    model_lipschitz: float
    converged: bool
    distinct_samples: int
    dimension: int
    residual: float
    planes: int
    repair: float = 0.0

    def __str__(self) -> str:
        source = (
            "estimated: the smallest that the data allows" if self.lipschitz_estimated else "stated"
        )
        lines = [
            f"Reconstruction with {self.planes:,} planes from {self.distinct_samples:,} samples",
            f"  error on the samples  RMSE {self.rmse:.3g}, largest {self.max_error:.3g}",
            f"  Lipschitz constant    {self.lipschitz:.6g} ({source})",
            f"  the model's own       at most {self.model_lipschitz:.6g}",
            f"  subspace              d = {self.dimension}, residual {self.residual:.3g}",
            f"  converged             {'yes' if self.converged else 'NO'}",
        ]
        if self.repair:
            lines.insert(2, f"  repair of the data    at most {self.repair:.3g}")
        return "\n".join(lines)


@dataclass(frozen=True, kw_only=True)
class RegressionReport:
    """The second result of `regress`. Printing it gives a summary.

    Attributes:
        rmse: Weighted root mean square error on the samples, of the model as returned.
        max_error: The largest such error.
        objective: The weighted sum of its losses; for the squared loss, of its squared errors.
        gap: No function of the stated shape has an objective lower by more than this share (with
            `ridge`, counting its penalty). It is that of the model as returned, against functions
            on V_d. A nearly exact fit counts as one that is off by 0.1%.
        lipschitz: A proven bound on the model's Lipschitz constant, `lipschitz_bound(model)`.
        converged: Whether the solver's own gap is at most 1e-5 (above 2,000 distinct points, 1e-3),
            and rounding the model has not spoiled the fit.
        loss: Its name.
        delta: That of the Huber loss, given or estimated; otherwise None.
        iterations: How many the solver took.
        distinct_samples: How many there were.
        dimension: That of V_d, the subspace that was found for the samples.
        residual: The largest distance of a sample from it, in the norm of the space.
        planes: How many planes the model has.
    """

    rmse: float
    max_error: float
    objective: float
    gap: float
    lipschitz: float
    converged: bool
    loss: str
    delta: float | None
    iterations: int
    distinct_samples: int
    dimension: int
    residual: float
    planes: int

    def __str__(self) -> str:
        loss = self.loss + ("" if self.delta is None else f", delta {self.delta:.3g}")
        lines = [
            f"Regression with {self.planes:,} planes on {self.distinct_samples:,} distinct samples",
            f"  error on the samples  RMSE {self.rmse:.3g}, largest {self.max_error:.3g}",
            f"  objective             {self.objective:.7g} ({loss})",
            f"  optimality gap        {self.gap:.2g}, after {self.iterations} iterations",
            f"  Lipschitz constant    at most {self.lipschitz:.6g}",
            f"  subspace              d = {self.dimension}, residual {self.residual:.3g}",
            f"  converged             {'yes' if self.converged else 'NO'}",
        ]
        return "\n".join(lines)


@dataclass(frozen=True, kw_only=True)
class RefinementReport:
    """The second result of `refine`. Printing it gives a summary.

    Attributes:
        rmse: Root mean square error on the samples, of the model as returned.
        max_error: The largest such error.
        repair: How far the samples miss convexity, through noise. The bound allows for it.
        error_bound: On no candidate is the model farther than this from the function.
        certified: Whether that rests on a stated constant. If not, it is an estimate.
        lipschitz: That constant; or else about twice the smallest that the samples allow.
        converged: Whether the bound is within `tolerance`; without one, whether nothing failed.
        calls: How many calls of the oracle gave a value.
        exception: What the oracle raised, or the interrupt; otherwise None.
        samples: `(x, y)` or `(x, y, gradients)`: the earlier evaluations, then the new ones.
        widths: The widest interval after 0, 1, 2, ... calls.
    """

    rmse: float
    max_error: float
    error_bound: float
    certified: bool
    lipschitz: float
    converged: bool
    calls: int
    exception: BaseException | None
    samples: tuple[Floats, ...] = field(repr=False)
    widths: Floats = field(repr=False)
    repair: float = 0.0

    def __str__(self) -> str:
        basis = "certified" if self.certified else "estimated"
        lines = [
            f"Refinement with {self.calls:,} calls, to {len(self.samples[0]):,} samples",
            f"  error on the samples     RMSE {self.rmse:.3g}, largest {self.max_error:.3g}",
            f"  error on the candidates  at most {self.error_bound:.3g} ({basis})",
            f"  Lipschitz constant       {self.lipschitz:.6g}",
            f"  converged                {'yes' if self.converged else 'NO'}",
        ]
        if self.repair:
            lines.insert(2, f"  repair of the data       at most {self.repair:.3g}")
        if self.exception is not None:
            lines.append(f"  stopped by               {self.exception!r}")
        return "\n".join(lines)


class History(NamedTuple):
    """A network's training, checked up to 40 times.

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

    Attributes:
        rmse: Weighted root mean square error on the samples, of the model as returned.
        max_error: The largest such error.
        held_out_rmse: An estimate of the error on new samples, noise included: that of each
            network on the rows that it did not train on. Averaging the networks usually does
            better. NaN below five distinct points, where nothing is held out.
        lipschitz: A proven bound on the model's Lipschitz constant, `lipschitz_bound(model)`.
        lipschitz_lower: A slope that the model reaches, from `lipschitz_lower_bound`.
        converged: False if training blew up, or was still gaining fast when its steps ran out.
        history: That of the network with the least held-out error.
        distinct_samples: How many there were.
        dimension: That of V_d, the subspace that was found for the samples.
        residual: The largest distance of a sample from it, in the norm of the space.
        networks: How many networks the model averages.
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
        return "\n".join(lines)
