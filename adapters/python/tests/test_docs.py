import re
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[3] / "docs"
EXAMPLES = re.findall(r"```python\n(.*?)```\n\n```text\n(.*?)```", (DOCS / "python.md").read_text(), re.DOTALL)


def test_every_example_shows_its_output():
    assert len(EXAMPLES) == (DOCS / "python.md").read_text().count("```python") > 0


@pytest.mark.parametrize(("code", "output"), EXAMPLES, ids=range(len(EXAMPLES)))
def test_an_example_prints_what_the_page_shows(spawn, code, output):
    child = spawn(code)
    assert (child.communicate(), child.returncode) == ((output, ""), 0)
