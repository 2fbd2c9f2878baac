import re
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[3] / "docs"
EXAMPLES = re.findall(r"```python\n(.*?)```\n\n```text\n(.*?)```", (DOCS / "python.md").read_text(), re.DOTALL)

# The script must stay the main module, as a worker imports its function from there.
RUN = """
    import multiprocessing, sys
    multiprocessing.set_start_method(sys.argv[1])
    __file__ = sys.argv[2]
    with open(__file__) as script:
        exec(script.read())
"""


def test_every_example_shows_its_output():
    assert len(EXAMPLES) == (DOCS / "python.md").read_text().count("```python") > 0


@pytest.mark.parametrize(("code", "output"), EXAMPLES, ids=range(len(EXAMPLES)))
def test_an_example_prints_what_the_page_shows(spawn, tmp_path, code, output):
    (script := tmp_path / "example.py").write_text(code)
    for method in ["fork", "spawn", "forkserver"] if "multiprocessing" in code else ["fork"]:
        child = spawn(RUN, method, script)
        assert (child.communicate(), child.returncode) == ((output, ""), 0), method
