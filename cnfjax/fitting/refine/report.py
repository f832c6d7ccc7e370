"""The report of `refine`."""

from dataclasses import dataclass, field

from cnfjax.arrays import Floats


@dataclass(frozen=True, kw_only=True)
class RefinementReport:
    """The second result of `refine`. Printing it gives a summary.

    Attributes:
        rmse: Root mean square error on the samples, of the model as returned.
        max_error: The largest such error.
        repair: How far the samples miss convexity, through noise. The bound allows for it.
        error_bound: On no candidate is the model farther than this from the function.
        certified: Whether that rests on a stated constant. If not, it is an estimate.
        assumed_lipschitz: The stated constant, or about twice the least that the samples allow.
        lipschitz: A proven bound on the model's Lipschitz constant, `lipschitz_bound(model)`.
        converged: Whether there is a `tolerance`, and the bound is within it.
        tolerance: The one that was asked for, or None.
        calls: How many calls of the oracle gave a value.
        exception: What the oracle raised, or the interrupt; otherwise None.
        samples: `(x, y)` or `(x, y, gradients)`: the earlier evaluations, then the new ones.
        widths: The widest interval after 0, 1, 2, ... calls.
    """

    rmse: float
    max_error: float
    error_bound: float
    certified: bool
    assumed_lipschitz: float
    lipschitz: float
    converged: bool
    tolerance: float | None
    calls: int
    exception: BaseException | None
    samples: tuple[Floats, ...] = field(repr=False)
    widths: Floats = field(repr=False)
    repair: float

    def __str__(self) -> str:
        basis = "certified" if self.certified else "estimated"
        lines = [
            f"Refinement with {self.calls:,} calls, to {len(self.samples[0]):,} samples",
            f"  error on the samples     RMSE {self.rmse:.3g}, largest {self.max_error:.3g}",
            f"  error on the candidates  at most {self.error_bound:.3g} ({basis})",
            f"  Lipschitz constant       {self.assumed_lipschitz:.6g} assumed",
        ]
        if self.tolerance is not None:
            met = "met" if self.converged else "NOT met"
            lines.append(f"  tolerance                {self.tolerance:.3g}, {met}")
        if self.repair:
            lines.insert(2, f"  repair of the data       at most {self.repair:.3g}")
        if self.exception is not None:
            lines.append(f"  stopped by               {self.exception!r}")
        return "\n".join(lines)
