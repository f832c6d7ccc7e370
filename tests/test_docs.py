import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
EXAMPLES = {
    page.name: "\n".join(blocks)
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if (blocks := re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL))
}


SLOW = dict.fromkeys(
    ["README.md", "calculus.md", "certificates.md", "context.md", "loops.md"], pytest.mark.slow
)


@pytest.mark.parametrize("page", [pytest.param(p, marks=SLOW.get(p, ())) for p in EXAMPLES])
def test_examples_run(page):
    exec(compile(EXAMPLES[page], page, "exec"), {})


def test_the_reference_is_up_to_date():
    reference = runpy.run_path(str(ROOT / "docs/make_reference.py"))["reference"]()
    assert (ROOT / "docs/api.md").read_text(encoding="utf-8") == reference


def test_the_map_of_the_paper_names_real_tests():
    named = re.findall(r"(\w+\.py)::(\w+)", (ROOT / "docs/paper.md").read_text(encoding="utf-8"))
    assert named
    for file, test in named:
        assert f"def {test}(" in (ROOT / "tests" / file).read_text(encoding="utf-8")
