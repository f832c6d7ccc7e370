"""A hook for MkDocs: each notebook becomes a page, with what `make notebooks` printed and drew."""

import re
from pathlib import Path

import jupytext
from mkdocs.structure.files import File

ROOT = Path(__file__).parent.parent
NAMES = [path.stem for path in sorted(ROOT.glob("notebooks/*.py"))]


def on_config(config):
    config.nav.insert(-1, {"Notebooks": [f"notebooks/{name}.md" for name in NAMES]})


def on_files(files, config):
    for name in NAMES:
        cells = jupytext.read(ROOT / f"notebooks/{name}.py").cells
        parts = [
            c.source if c.cell_type == "markdown" else f"```python\n{c.source}\n```" for c in cells
        ]
        parts += ["## Output", f"```text\n{(ROOT / f'build/{name}.txt').read_text()}```"]
        picture = (ROOT / f"build/{name}.png").read_bytes()
        page = "\n\n".join([*parts, f"![The notebook's picture]({name}.png)"])
        files.append(File.generated(config, f"notebooks/{name}.png", content=picture))
        files.append(File.generated(config, f"notebooks/{name}.md", content=page))


def on_page_markdown(markdown, **_):
    """The pages link to the scripts, so that they also work in a clone."""
    return re.sub(r"\]\(\.\./(notebooks/\w+)\.py\)", r"](\1.md)", markdown)
