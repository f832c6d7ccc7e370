"""The report of `regress`."""

from dataclasses import dataclass

from cnfjax.arrays import Floats


@dataclass(frozen=True, kw_only=True)
class RegressionReport:
    """The second result of `regress`. Printing it gives a summary.

    With the log loss, its errors are those of `log y`.

    Attributes:
        rmse: Weighted root mean square error on the samples, of the model as returned.
        max_error: The largest such error.
        objective: The weighted sum of its losses; for the squared loss, of its squared errors.
        gap: No function of the stated shape has an objective lower by more than this share (with
            `ridge`, counting its penalty). It is that of the model as returned, against functions
            on the samples' span. It rests on a dual point that was checked. NaN if `local`.
        lipschitz: A proven bound on the model's Lipschitz constant, `lipschitz_bound(model)`.
        converged: Whether the solver's gap is at most 1e-5 (above 2,000 distinct points, 1e-3), or
            only rounding. If `local`, whether the loss had stopped falling.
        loss: Its name.
        delta: The Huber loss's threshold, given or estimated; otherwise None.
        iterations: How many the solver took.
        distinct_samples: How many there were.
        dimension: The dimension of the affine subspace that the samples span.
        residual: The largest distance of a sample from it, in the norm of the space.
        planes: How many planes the model has.
        ridge: Its strength, as given or chosen.
        held_out_rmse: If something was chosen by `"auto"`, the weighted error on held-out points,
            noise included, of fits to three quarters of them. Otherwise None.
        local: Whether the optimum is only a local one, as with `max_planes` or the log loss.
        coefficients: Those of the covariates: an array, or a dict by name if they have names or
            categories. An indicator is named `"column=category"`. None without covariates.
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
    ridge: float = 0.0
    held_out_rmse: float | None = None
    local: bool = False
    coefficients: dict[str, float] | Floats | None = None

    def __str__(self) -> str:
        loss = self.loss + ("" if self.delta is None else f", delta {self.delta:.3g}")
        gap = "unknown: the optimum is local" if self.local else f"{self.gap:.2g}"
        lines = [
            f"Regression with {self.planes:,} planes on {self.distinct_samples:,} distinct samples",
            f"  error on the samples  RMSE {self.rmse:.3g}, largest {self.max_error:.3g}",
            f"  objective             {self.objective:.7g} ({loss})",
            f"  optimality gap        {gap}, after {self.iterations} iterations",
            f"  Lipschitz constant    at most {self.lipschitz:.6g}",
            f"  subspace              d = {self.dimension}, residual {self.residual:.3g}",
            f"  converged             {'yes' if self.converged else 'NO'}",
        ]
        if self.held_out_rmse is not None:
            held_out = f"RMSE {self.held_out_rmse:.3g}, with a ridge of {self.ridge:.3g}"
            lines.insert(2, f"  held out              {held_out}")
        if (found := self.coefficients) is not None:
            named = found.items() if isinstance(found, dict) else enumerate(found)
            lines += [f"  coefficient of {name}: {value:.6g}" for name, value in named]
        return "\n".join(lines)
