"""The evaluations that have been paid for, and what an oracle may answer."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from cnfjax.arrays import Floats
from cnfjax.data.numbers import Numbers, read_numbers, stack
from cnfjax.data.reading import read_samples
from cnfjax.notices import warn

Oracle = Callable[[Floats], Any]


def require_oracle(oracle: object) -> None:
    if not callable(oracle):
        raise ValueError(f"oracle must be a function of points, not a {type(oracle).__name__}.")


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
def errors_with_samples(log: Any) -> Iterator[None]:
    """Any error that is raised inside gets `log.samples`."""
    try:
        yield
    except BaseException as error:
        error.samples = samples = log.samples  # type: ignore[attr-defined]
        error.add_note(f"The {len(samples[1])} evaluations so far are in this error's `samples`.")
        raise


class EvaluationLog:
    """Each evaluation's point, value and gradient, if it has one, as they were given."""

    def __init__(self, candidates: Numbers, samples: Any) -> None:
        self.element, self.columns = candidates.nearest.shape[1:], candidates.columns
        self.entries: list[list[Numbers]] = []
        if samples is not None:
            self.enter_earlier(samples)
        self.earlier = len(self.entries)

    @property
    def calls(self) -> int:
        return len(self.entries) - self.earlier

    @property
    def numbers(self) -> list[Numbers]:
        """x, y, and the gradients if every entry has one."""
        shapes = self.element, (), self.element
        parts = zip(zip(*self.entries, strict=False), shapes, strict=False)
        return [stack(rows, shape)._replace(columns=self.columns) for rows, shape in parts]

    @property
    def samples(self) -> tuple[Floats, ...]:
        """The same as arrays, whose types say how they were rounded."""
        if not self.entries:
            return np.empty((0, *self.element)), np.empty(0)
        return tuple(part.as_array() for part in self.numbers)

    def ask(self, oracle: Oracle, point: Numbers) -> None:
        """`point` is one flat row."""
        given = point.as_array() if point.remainders.any() else point.nearest.copy()
        answer = oracle(given.reshape(1, *self.element))
        is_pair = isinstance(answer, tuple | list) and len(answer) == 2
        value = read_numbers("the oracle's value", answer[0] if is_pair else answer)
        if value.nearest.size != 1:
            raise ValueError(
                f"The oracle got one point and returned values shaped {value.nearest.shape}. It "
                "must return one value for each point, or the pair (values, gradients)."
            )
        # The value is entered first, so that a bad gradient does not lose it.
        self.entries.append([point, value])
        if is_pair:
            gradient = read_numbers("the oracle's gradient", answer[1], self.columns)
            if gradient.nearest.size != given.size:
                raise ValueError(
                    f"The oracle's gradients are shaped {gradient.nearest.shape}, and its points "
                    f"{(1, *self.element)}; they must match."
                )
            self.entries[-1].append(gradient)

    def warn_if_mixed(self) -> None:
        if len(set(map(len, self.entries))) > 1:
            warn("Only some of the samples have gradients, so none was used or kept.")

    def enter_earlier(self, samples: Any) -> None:
        if not isinstance(samples, tuple | list) or len(samples) not in (2, 3):
            raise ValueError("samples must be (x, y) or (x, y, gradients), like `report.samples`.")
        x, y, gradients = samples[0], samples[1], samples[2] if len(samples) == 3 else None
        if np.size(x) == np.size(y) == 0:
            return
        parts = [read_numbers("x", x, self.columns), read_numbers("y", y)]
        self.columns = self.columns or parts[0].columns
        if gradients is not None:
            parts.append(read_numbers("gradients", gradients, self.columns))
        x, y, gradients = (*parts, None)[:3]
        element = read_samples(x, y, gradients, concave=False, dtype=np.dtype(float)).origin.shape
        if element != self.element:
            raise ValueError(
                f"The points in samples are shaped {element}, and the others {self.element}."
            )
        self.entries += [
            [part.take([row]) for part in parts] for row in range(len(parts[0].nearest))
        ]
