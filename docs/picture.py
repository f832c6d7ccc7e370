"""Draws the README's picture from its example: `python docs/picture.py`."""

import re
from pathlib import Path

from cnfjax import plot

docs, names = Path(__file__).parent, {}
exec(
    re.search(r"```python\n(.*?)```", (docs.parent / "README.md").read_text(), re.DOTALL)[1], names
)
axes = plot.slice(names["model"], 0, 200, samples=(names["stock"], names["cost"]))
axes.collections[0].set(color="0.7", sizes=[5], zorder=1)
axes.plot(names["best"].x, names["best"].value, "*", color="C0", ms=16, zorder=5, label="minimum")
axes.set(xlabel="order quantity", ylabel="cost")
axes.legend()
axes.figure.set_size_inches(6, 3)
axes.figure.savefig(docs / "newsvendor.png", dpi=100)
