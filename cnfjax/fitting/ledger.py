"""The evaluations that have been paid for, and what an oracle may answer."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from cnfjax.arguments import finite_array
from cnfjax.arrays import Floats
from cnfjax.data.reading import read_samples, read_slopes

Oracle = Callable[[Floats], Any]


class Ledger:
    """One entry for each evaluation: a point, a value, and a gradient or None."""

    def __init__(self, element: tuple[int, ...], samples: Any) -> None:
        self.element = element
        self.entries: list[tuple[Floats, float, Floats | None]] = []
        if samples is not None:
            self._enter_earlier(samples)
        self.earlier = len(self.entries)

    @property
    def calls(self) -> int:
        return len(self.entries) - self.earlier

    @property
    def samples(self) -> tuple[Floats, ...]:
        """`(x, y)`, and the gradients if every entry has one."""
        x, y, gradients = zip(*self.entries, strict=True) if self.entries else ((), (), ())
        parts = np.array(x).reshape(-1, *self.element), np.array(y, np.float64)
        if not gradients or any(gradient is None for gradient in gradients):
            return parts
        return *parts, np.reshape(gradients, parts[0].shape)

    def ask(self, oracle: Oracle, point: Floats) -> None:
        answer = oracle(point[None].copy())
        is_pair = isinstance(answer, tuple | list) and len(answer) == 2
        value = finite_array("the oracle's value", answer[0] if is_pair else answer)
        if value.size != 1:
            raise ValueError(
                f"The oracle got one point and returned values shaped {value.shape}. It must "
                "return one value for each point, or the pair (values, gradients)."
            )
        # The value is entered first, so that a bad gradient does not lose it.
        self.entries.append((point, value.item(), None))
        if is_pair:
            gradient = finite_array("the oracle's gradient", answer[1])
            if gradient.size != point.size:
                raise ValueError(
                    f"The oracle's gradients are shaped {gradient.shape}, and its points "
                    f"{point[None].shape}; they must match."
                )
            self.entries[-1] = point, value.item(), gradient.reshape(self.element)

    def warn_if_mixed(self) -> None:
        if len({gradient is None for _, _, gradient in self.entries}) > 1:
            warnings.warn(
                "Only some of the samples have gradients, so none was used or kept.", stacklevel=3
            )

    def _enter_earlier(self, samples: Any) -> None:
        if not isinstance(samples, tuple | list) or len(samples) not in (2, 3):
            raise ValueError("samples must be (x, y) or (x, y, gradients), like `report.samples`.")
        x, y, gradients = samples[0], samples[1], samples[2] if len(samples) == 3 else None
        if np.size(x) == np.size(y) == 0:
            return
        element = read_samples(x, y, gradients, concave=False, dtype=np.dtype(float)).origin.shape
        if element != self.element:
            raise ValueError(
                f"The points in samples are shaped {element}, and the candidates {self.element}."
            )
        x, y = finite_array("x", x), finite_array("y", y).ravel()
        slopes = (
            [None] * len(x) if gradients is None else read_slopes("gradients", gradients, element)
        )
        self.entries += zip(x, y, slopes, strict=True)
