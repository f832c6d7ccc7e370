"""The evaluations that have been paid for, and what an oracle may answer."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from cnfjax.arguments import real_array
from cnfjax.arrays import Floats
from cnfjax.data.numbers import Numbers, read_numbers, read_values, stack
from cnfjax.data.reading import read_given
from cnfjax.labels import in_column_order
from cnfjax.notices import warn
from cnfjax.precision import relative_rounding

Oracle = Callable[[Floats], Any]


def require_oracle(oracle: object, name: str = "oracle") -> None:
    if not callable(oracle):
        raise ValueError(f"{name} must be a function of points, not a {type(oracle).__name__}.")


def ask_in_turn(ask: Callable[[Any], None], points: Iterable[Any]) -> BaseException | None:
    """Call `ask` on each point; return its error or an interrupt, if one ends that early.

    An error in choosing the points is raised.
    """
    try:
        for point in points:
            try:
                ask(point)
            except Exception as error:
                return error
    except KeyboardInterrupt as interrupt:
        return interrupt
    return None


def warn_of_stop(driver: str, calls: int, failure: BaseException, holder: str) -> None:
    warn(
        f"{driver} stopped after {calls} calls, on {failure!r}. The result holds every evaluation "
        f"so far; pass samples={holder}.samples to go on."
    )


@contextlib.contextmanager
def errors_with_samples(samples_so_far: Callable[[], tuple[Floats, ...]]) -> Iterator[None]:
    """Attach the samples to any error that is raised inside."""
    try:
        yield
    except BaseException as error:
        error.samples = samples = samples_so_far()  # type: ignore[attr-defined]
        error.add_note(f"The {len(samples[1])} evaluations so far are in this error's `samples`.")
        raise


class EvaluationLog:
    """Each evaluation's point, value and gradient, if it has one, as they were given.

    A gradient may hold a NaN or an infinity, as at a kink or on a boundary. It is kept, unused.
    """

    def __init__(self, candidates: Numbers, samples: Any) -> None:
        self.element = candidates.nearest.shape[1:]
        self.columns = candidates.columns
        self.entries: list[list[Numbers]] = []
        if samples is not None:
            self.enter_earlier(samples)
        self.earlier = len(self.entries)

    @property
    def calls(self) -> int:
        return len(self.entries) - self.earlier

    @property
    def numbers(self) -> list[Numbers]:
        """x, y, and the gradients if every entry has a finite one."""
        is_complete = all(map(_has_gradient, self.entries))
        return self._stacked([entry if is_complete else entry[:2] for entry in self.entries])

    @property
    def samples(self) -> tuple[Floats, ...]:
        """Every entry, as arrays whose types say how they were rounded."""
        if not self.entries:
            return np.empty((0, *self.element)), np.empty(0)
        is_given = any(len(entry) > 2 for entry in self.entries)
        entries = self._padded(self.entries) if is_given else self.entries
        return tuple(map(as_array, self._stacked(entries)))

    def _padded(self, entries: list[list[Numbers]]) -> list[list[Numbers]]:
        missing = Numbers(np.full(self.element, np.nan), np.zeros(self.element), np.zeros(1))
        return [[*entry, missing][:3] for entry in entries]

    def _stacked(self, entries: list[list[Numbers]]) -> list[Numbers]:
        shapes = self.element, (), self.element
        parts = zip(zip(*entries, strict=True), shapes, strict=False)
        return [stack(rows, shape)._replace(columns=self.columns) for rows, shape in parts]

    def ask(self, oracle: Oracle, point: Numbers) -> None:
        """Call the oracle on one flat row, and enter its answer."""
        given = point.as_array() if point.remainders.any() else point.nearest.copy()
        answer = oracle(given.reshape(1, *self.element))
        is_pair = isinstance(answer, tuple | list) and len(answer) == 2
        value = read_values("the oracle's value", answer[0] if is_pair else answer)
        if value.nearest.size != 1:
            raise ValueError(
                f"The oracle got one point and returned values shaped {value.nearest.shape}. It "
                "must return one value for each point, or the pair (values, gradients)."
            )
        # The value is entered first, so that a bad gradient does not lose it.
        self.entries.append([point, value])
        if is_pair:
            gradient = self._read_gradients("the oracle's gradient", answer[1])
            if gradient.nearest.size != point.nearest.size:
                raise ValueError(
                    f"The oracle's gradients are shaped {gradient.nearest.shape}, and its points "
                    f"{(1, *self.element)}; they must match."
                )
            self.entries[-1].append(gradient)

    def _read_gradients(self, name: str, value: Any) -> Numbers:
        value = in_column_order(name, value, self.columns)
        array = real_array(name, value)
        if np.isfinite(array).all():
            return read_numbers(name, value)
        return Numbers(array, np.zeros(array.shape), np.array([relative_rounding(value)]))

    def warn_if_mixed(self) -> None:
        if len(self.numbers) < len(self.samples):
            warn("Only some of the samples have finite gradients, so none was used.")

    def enter_earlier(self, samples: Any) -> None:
        if not isinstance(samples, tuple | list) or len(samples) not in (2, 3):
            raise ValueError("samples must be (x, y) or (x, y, gradients), like `report.samples`.")
        x, y = samples[:2]
        gradients = samples[2] if len(samples) == 3 else None
        if np.size(x) == np.size(y) == 0:
            return
        parts = [read_numbers("x", x, self.columns), read_values("y", y)]
        self.columns = self.columns or parts[0].columns
        finite = None
        if gradients is not None:
            parts.append(self._read_gradients("gradients", gradients))
            finite = np.nan_to_num(parts[2].nearest, posinf=0, neginf=0)
        element = read_given(parts[0], parts[1], finite, None, None).x.nearest.shape[1:]
        if element != self.element:
            raise ValueError(
                f"The points in samples are shaped {element}, and the others {self.element}."
            )
        for row in range(len(parts[0].nearest)):
            self.entries.append([part.take([row]) for part in parts])


def _has_gradient(entry: list[Numbers]) -> bool:
    return len(entry) > 2 and bool(np.isfinite(entry[2].nearest).all())


def as_array(numbers: Numbers) -> np.ndarray:
    """Return `numbers.as_array()`, in the type that the finite numbers ask for."""
    is_finite = np.isfinite(numbers.nearest)
    array = numbers._replace(nearest=np.where(is_finite, numbers.nearest, 0)).as_array().copy()
    array[~is_finite] = numbers.nearest[~is_finite]
    return array
