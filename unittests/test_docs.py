"""The manual's commands run, its links lead somewhere, and its generated page is current."""

import os
import re
import runpy
import sys
from pathlib import Path

import pytest

from unittests.launching import ROOT, finish, start

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]


def test_the_first_guide_runs_as_written(tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    blocks = re.findall(r"```(sh|python)\n(.*?)```", (ROOT / "docs/fine_tuning.md").read_text(), re.DOTALL)
    script = "\n".join(code if kind == "sh" else f"python - <<'END'\n{code}END" for kind, code in blocks)
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    status, output = finish(start(["bash", "-ec", f'cd "$0"\n{script}', tmp_path], PATH=path))
    assert status == 0, output
    assert output.endswith("(10, 4)\n")


def test_the_configuration_page_is_current():
    generator = runpy.run_path(str(ROOT / "tools/generate_docs.py"))
    assert generator["render"]() == generator["PAGE"].read_text(), "Run: python tools/generate_docs.py"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
