"""Every Python example in the manual, and every notebook.

They run in one process under one stage cache, so examples that repeat an audit share its work.
"""

import json
import re
import warnings
from pathlib import Path

import matplotlib
import pytest
from IPython.core.interactiveshell import InteractiveShell

import jaxshield

ROOT = Path(__file__).parents[1]
EXAMPLE = re.compile(r"(?ms)^```python\n(.*?)^```")
PAGES = [
    page
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if EXAMPLE.search(page.read_text("utf-8"))
]
CLAIMS = {
    "README": "finding.verdict == 'found' and (after > before).all()",
    "dormant": "finding.verdict == 'not_found'",
    "sequences": "finding.verdict == 'found'",
    "teams": "finding.affected",
    "duel.ipynb": "wins['attacked'] + 0.15 < wins['attacked, with the guard']",
    "first_audit.ipynb": "min(returns['after, attacked'], returns['after, clean'])"
    " > 0.95 * returns['before, clean']",
    "shine.ipynb": "precision >= 0.8 and (trigger.mask == true.mask).all()"
    " and min(returns['after, attacked'], returns['after, clean'])"
    " > 0.9 * returns['before, clean']",
    "plan2cleanse.ipynb": "acceptance.accepted.any() and min(recovery.values()) > 0.8"
    " and jaxshield.trigger_f1(patch.mask, victim.trigger.mask) == 1",
    "your_agent.ipynb": "jaxshield.evaluate(key, loaded, env, episodes=32).mean > 475",
    "your_defence.ipynb": "recovery['dormant'] > 0.9 > 0.1 > recovery['active']"
    " and min(retention.values()) > 0.9",
}


@pytest.fixture(scope="module", autouse=True)
def shared_stage_cache(tmp_path_factory):
    with jaxshield.resumable(tmp_path_factory.mktemp("stages"), check_hosts=False):
        yield


@pytest.fixture
def shell(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    matplotlib.use("agg")
    shell = InteractiveShell.instance(user_ns={})
    shell.reset()
    with warnings.catch_warnings():
        warnings.simplefilter("error", jaxshield.RepairWarning)
        warnings.simplefilter("error", jaxshield.GuardWarning)
        yield shell


def run_cells(shell, cells):
    results = []
    for cell in cells:
        execution = shell.run_cell(cell)
        execution.raise_error()
        results.append(execution.result)
    return results


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_of_a_page_run_in_order(page, shell):
    examples = EXAMPLE.findall(page.read_text("utf-8"))
    assert len(run_cells(shell, examples)) == len(examples) > 0
    if page.stem in CLAIMS:
        assert shell.ev(CLAIMS[page.stem])


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.name)
def test_notebook_runs_draws_figures_and_supports_its_claims(path, shell):
    from matplotlib import pyplot

    pyplot.close("all")
    cells = json.loads(path.read_bytes())["cells"]
    results = run_cells(shell, ["".join(x["source"]) for x in cells if x["cell_type"] == "code"])
    formats = [shell.display_formatter.format(x)[0] for x in results if x is not None]
    has_image = ("image/png" in data or "<img" in data.get("text/html", "") for data in formats)
    assert pyplot.get_fignums() or any(has_image)
    assert shell.ev(CLAIMS[path.name])
