"""What one round of a regression fits: `y` less its linear terms, or the log loss, linearised.

With `r = log(y / f) - z . b`, a Gauss-Newton round minimises `(r - df / f - z . db)^2`.
"""

from typing import Any

import numpy as np

from cnfjax.arrays import Floats
from cnfjax.data.numbers import read_numbers
from cnfjax.data.reading import Given
from cnfjax.fitting.regress.covariates import Covariates
from cnfjax.fitting.regress.formulation import best_linear
from cnfjax.models.shape import Shape
from cnfjax.solvers.regression.problem import Loss

# In one round, no value of `f` falls below this share of itself.
_LEAST_SHARE = 0.25


class WorkingRows:
    """The user's rows, with the estimates so far.

    Attributes:
        z: The covariates, less `centre` and over `spreads`. Where the shape does not let the model
            take up a constant or a factor, the centre is zero.
        coefficients: Those of `z`.
        f: For the log loss, the values at which it is linearised.
    """

    def __init__(
        self, given: Given, covariates: Any, shape: Shape, loss: Loss | None, has_interval: bool
    ) -> None:
        """`loss` is `None` for the log loss."""
        self.given = given
        self.is_log = loss is None
        self.is_used = used = given.weights > 0
        self.y = given.y.take(np.s_[:]).minus(0)[:, 0]
        if self.is_log and (self.y[used] <= 0).any():
            row = (used & (self.y <= 0)).argmax()
            raise ValueError(f'loss="log" needs y above 0, but row {row} has {self.y[row]:g}.')
        self.covariates: Covariates | None = None
        self.z = np.empty((len(used), 0))
        self.centre = self.spreads = self.coefficients = np.empty(0)
        if covariates is not None:
            is_cone = shape.times(2) == shape
            self._read(covariates, shape, loss, not has_interval and (is_cone or loss is not None))
        self.f = np.where(used, self.y, 1)

    def _read(self, covariates: Any, shape: Shape, loss: Loss | None, may_centre: bool) -> None:
        used = self.is_used
        self.covariates = Covariates.of(covariates, used)
        z = self.covariates.design(covariates, used)
        has_constant = self.is_log or not shape.homogeneous
        points = self.given.x.take(used)
        x = points.minus(has_constant * points.nearest.mean(0))
        ones = np.full((len(x), 1), float(has_constant))
        centred = z[used] - has_constant * np.median(z[used], 0)
        self.covariates.check_independent(centred, ones if self.is_log else np.hstack([ones, x]))
        self.centre = (may_centre and has_constant) * z[used].mean(0)
        self.spreads = np.sqrt(np.square(z[used] - self.centre).mean(0))
        self.z = (z - self.centre) / self.spreads
        self.coefficients = np.zeros(z.shape[1])
        if loss is not None:
            sign = -1 if shape.concave else 1
            # The best plane's coefficients leave values of the right size, and the right trend.
            design = np.hstack([self.z[used], ones, x / np.maximum(abs(x).max(0), 1e-300)])
            y = sign * (self.y[used] - has_constant * np.median(self.y[used]))
            found = best_linear(design, y, self.given.weights[used], loss, np.median(abs(y)) or 1.0)
            self.coefficients = sign * found[: z.shape[1]]

    @property
    def is_plain(self) -> bool:
        return not (self.is_log or self.z.size)

    def rows(self) -> Given:
        """Return what to fit next, with the covariates as its context."""
        given = self.given
        if self.is_plain:
            return given
        z = self.z
        y = self.y - z @ self.coefficients
        weights = given.weights
        if self.is_log:
            errors = self.residuals(self.f)
            # A value far below its sample has more curvature than Gauss and Newton allow for.
            stiffness = 1 + errors.clip(0)
            y = self.f * (1 + errors / stiffness)
            weights = weights * stiffness * np.square(self._unit / self.f)
            z = z * (self.f / self._unit)[:, None]
        context = read_numbers("covariates", z) if z.size else None
        return given._replace(y=read_numbers("y", y), weights=weights, context=context)

    @property
    def _unit(self) -> float:
        """The size of `f`, such that the working weights average as the user's do."""
        if not self.is_log:
            return 1.0
        logs = np.log(self.f[self.is_used])
        squares = np.average(
            np.exp(2 * (logs.min() - logs)), weights=self.given.weights[self.is_used]
        )
        return float(np.exp(logs.min()) / squares**0.5)

    def in_units_of_loss(self, error: float | None) -> float | None:
        return error and error / self._unit

    def update(self, f: Floats, change: Floats | float) -> float:
        """Take in a round's values and change in the coefficients. Return how far it moved."""
        change = np.zeros(self.z.shape[1]) + change / self._unit
        self.coefficients = self.coefficients + change
        if not self.is_log:
            return 0.0
        ratios = np.where(self.is_used, f / self.f, 1).clip(_LEAST_SHARE)
        self.f = ratios * self.f
        return float(max(abs(np.log(ratios)).max(), abs(change).max(initial=0)))

    def residuals(self, f: Floats) -> Floats:
        """Return each row's error, given the values of a round's model; 0 if it has no weight."""
        if self.is_log:
            errors = np.log(np.divide(self.y, f, out=np.ones(len(f)), where=self.is_used))
        else:
            errors = self.y - f
        return np.where(self.is_used, errors - self.z @ self.coefficients, 0)

    def for_user(self, model: Any) -> tuple[Any, dict[str, float] | Floats | None]:
        """Return the model and the coefficients that go with the covariates as they were given."""
        if self.covariates is None:
            return model, None
        coefficients = self.coefficients / self.spreads
        shift = float(coefficients @ self.centre)
        if self.is_log and abs(shift) > 300:
            raise ValueError(
                f"At covariates of zero the function is exp({-shift:.3g}) times as large, which no "
                "model can hold. Subtract a typical value from them."
            )
        if shift:
            model = np.exp(-shift) * model if self.is_log else model - shift
        return model, self.covariates.labelled(coefficients)
