"""The progress bar of every driver."""

from collections.abc import Callable, Iterable
from typing import Any

from tqdm import tqdm

# Wraps the steps of a stage, given with its name.
Track = Callable[[Iterable[Any], str], Iterable[Any]]

_QUIET_SECONDS = 1.0


def tracker(show: bool) -> Track:
    """A stage gets a bar on standard error once it has run for a moment."""
    return lambda steps, name: tqdm(
        steps, name, delay=_QUIET_SECONDS, leave=False, disable=not show
    )
