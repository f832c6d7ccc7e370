"""The result of `optimize`."""

import math
from dataclasses import dataclass, field
from typing import Literal

from cnfjax.arrays import Floats
from cnfjax.models import Functional

Status = Literal["optimal", "infeasible", "budget", "stalled", "stopped", "unproved"]


@dataclass(frozen=True, kw_only=True)
class Optimization:
    """What `optimize` returns. Printing it gives a summary.

    Attributes:
        x: The best feasible point that was evaluated; `None` if there is none.
        value: The oracle's value there, plus `cost . x`; otherwise an infinity. If `noisy`, the
            mean of calls that took no part in choosing `x`.
        standard_error: That of such a mean; NaN with fewer than two calls. Otherwise 0.
        bound: No feasible point is better, given that the answers are those of convex functions.
            It is infinite with values alone, and if `noisy`.
        certified: Whether weak duality proves `bound`. With `integrality` it rests on HiGHS.
        calls: At how many points there was an answer.
        status: `"optimal"` within `gap`; `"infeasible"`; `"budget"` if the calls ran out;
            `"stalled"` if rounding or `tolerance` leaves a wider gap; `"stopped"` by an exception
            or an interrupt; or `"unproved"` at the end of a search that has no bound.
        model: The oracle's cuts, without `cost`; with values alone, planes through them; `None` if
            there are none, or if `noisy`.
        samples: `(x, y)` or `(x, y, gradients)`, with NaN for what is missing. Infeasible points
            come last, with an infinite `y` and their `a` as a gradient, and then a fourth array has
            each row's `b`. After that come the values and the gradients of each constraint.
        history: `value` and `bound` after 0, 1, 2, ... calls, as two columns.
        exception: What the oracle raised, or the interrupt; otherwise None.
    """

    x: Floats | None
    value: float
    standard_error: float
    bound: float
    certified: bool
    calls: int
    status: Status
    model: Functional | None = field(repr=False)
    samples: tuple[Floats, ...] = field(repr=False)
    history: Floats = field(repr=False)
    exception: BaseException | None

    @property
    def converged(self) -> bool:
        """Whether `x` was shown to be optimal, within `gap`."""
        return self.status == "optimal"

    def __str__(self) -> str:
        basis = "certified" if self.certified else "rests on HiGHS"
        has_bound = math.isfinite(self.bound) or self.status == "infeasible"
        proved = f"{self.bound:.8g} ({basis})" if has_bound else "nothing is proved"
        error = (
            f", with a standard error of {self.standard_error:.3g}" if self.standard_error else ""
        )
        lines = [
            f"Optimisation with {self.calls:,} calls: {self.status}",
            f"  best value  {self.value:.8g}{error}",
            f"  bound       {proved}",
        ]
        if self.exception is not None:
            lines.append(f"  stopped by  {self.exception!r}")
        return "\n".join(lines)
