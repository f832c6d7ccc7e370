"""Writes api.md from the docstrings: `python docs/make_reference.py`."""

import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import cnfjax

MODULES = cnfjax, cnfjax.spaces, cnfjax.representer, cnfjax.risk, cnfjax.sklearn, cnfjax.plot


def signature(item: Any) -> str:
    parameters = inspect.signature(item.__init__ if inspect.isclass(item) else item).parameters
    bare = [p.replace(annotation=p.empty) for name, p in parameters.items() if name != "self"]
    return str(inspect.Signature(bare))


def markdown(docstring: str) -> Iterator[str]:
    prose, *sections = re.split(r"^(\w+):\n", docstring, flags=re.MULTILINE)
    yield prose.strip()
    for title, indented in zip(sections[::2], sections[1::2], strict=True):
        body = textwrap.dedent(indented).strip()
        if title == "Example":
            yield f"```pycon\n{body}\n```"
        else:
            yield f"*{title}*\n\n" + re.sub(r"^(\w+):", r"- `\1`:", body, flags=re.MULTILINE)


def entry(name: str, item: Any) -> Iterator[str]:
    is_result = isinstance(item, type) and (issubclass(item, tuple) or name.endswith("Report"))
    yield f"### `{name}`"
    if not (is_result or inspect.isabstract(item)):
        call = textwrap.fill(name + signature(item), 100, subsequent_indent="    ")
        yield f"```text\n{call}\n```"
    yield from markdown(inspect.getdoc(item))
    for method, function in vars(item).items() if inspect.isclass(item) else ():
        # Other methods are for the package itself, even those without an underscore.
        if inspect.isfunction(function) and f"`.{method}`" in inspect.getdoc(item):
            yield f"`.{method}{signature(function)}`: {inspect.getdoc(function)}"


def reference() -> str:
    blocks = ["# API reference", "Made from the docstrings by `python docs/make_reference.py`."]
    for module in MODULES:
        blocks += [f"## {module.__name__}", inspect.getdoc(module)]
        for name in sorted(module.__all__, key=str.lower):
            if not inspect.ismodule(item := getattr(module, name)):
                blocks += entry(name, item)
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("api.md").write_text(reference(), encoding="utf-8")
