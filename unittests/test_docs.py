"""The manual's commands run, its links, paths and names lead somewhere, and its generated page is current."""

import importlib
import os
import re
import runpy
import signal
import sys
import threading
from pathlib import Path

import pytest

from paddle_embodied.serving.client import PolicyClient
from unittests.launching import ROOT, finish, start

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]


def code_blocks(page):
    return re.findall(r"```(sh|python)\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def start_script(script, folder):
    (folder / "examples").symlink_to(ROOT / "examples")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    return start(["bash", "-ec", f'cd "$0"\n{script}', folder], PATH=path)


def test_the_first_guide_runs_as_written(tmp_path):
    blocks = code_blocks("docs/fine_tuning.md")
    script = "\n".join(code if kind == "sh" else f"python - <<'END'\n{code}END" for kind, code in blocks)
    status, output = finish(start_script(script, tmp_path))
    assert status == 0, output
    assert output.endswith("(10, 4)\n")


def test_the_loop_of_corrections_runs_at_a_tiny_size(tmp_path):
    pytest.importorskip("metaworld")
    script = "\n".join(code for _, code in code_blocks("docs/improving.md"))
    script = script.replace("--train-iters 500", "--train-iters 2 --eval-samples 4 --num-workers 0")
    script = re.sub(r"--episodes \d+ --workers 2", "--episodes 6 --tasks button-press-v3 max_steps=12", script)
    status, output = finish(start_script(script, tmp_path))
    assert status == 0 and "Success in metaworld" in output and "held-out episodes of demos" in output, output
    assert "| corrections |" in (tmp_path / "outputs/loop/policy/README.md").read_text()


def test_both_readmes_give_the_same_commands():
    english, chinese = (
        [re.sub(" *#.*", "", code) for _, code in code_blocks(page)] for page in ("README.md", "README_zh.md")
    )
    assert english == chinese
    assert english[0] == "bash examples/quickstart.sh\nbash tools/test.sh\n"


@pytest.mark.skipif(Path(sys.prefix).resolve() != (ROOT / ".venv").resolve(), reason="it would install into .venv/")
def test_the_quick_start_runs_to_its_report(tmp_path):
    command = ["bash", ROOT / "examples/quickstart.sh", "--train-iters", 2, "--eval-samples", 4]
    status, output = finish(start(command, RUN=str(tmp_path / "run"), EPISODES="1"))
    assert status == 0, output
    assert f"Report: {tmp_path}/run/eval/report.html" in output


def test_the_readmes_other_commands_run_at_a_tiny_size(tmp_path):
    script = code_blocks("README.md")[1][1]
    smaller = {"DATASET": "examples/metaworld/demos", "--nproc 8": "--nproc 2 --train-iters 2", "pi05 ": "pi05_tiny "}
    smaller |= {
        "--pretrained-checkpoint lerobot/pi05_base": "",
        "paddle-embodied serve": "exec paddle-embodied serve --port 0",
    }
    for written, used in smaller.items():
        assert written in script
        script = script.replace(written, used)
    process, lines = start_script(script, tmp_path), []
    watchdog = threading.Timer(300, os.killpg, [process.pid, signal.SIGKILL])
    watchdog.start()
    try:
        assert any(lines.append(line) or "ws://" in line for line in process.stdout), "".join(lines)
        assert re.search(r"The checkpoint is .*/step_2\.", "".join(lines))
        with PolicyClient(re.search(r"ws://[\d.:]+", lines[-1])[0]) as policy:
            assert policy.metadata["robots"]["sawyer"]["action_dim"] == 4
    finally:
        watchdog.cancel()
        process.terminate()
        finish(process, 60)


def test_the_configuration_page_is_current():
    generator = runpy.run_path(str(ROOT / "tools/generate_docs.py"))
    assert generator["render"]() == generator["PAGE"].read_text(), "Run: python tools/generate_docs.py"


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_source_paths_exist(page):
    roots = [ROOT, ROOT / "paddle_embodied"]
    folders = "|".join(path.name for root in roots for path in root.iterdir() if path.name.isalpha())
    paths = set(re.findall(rf"(?<![\w/.])(?:{folders})/[\w/]+\.(?:py|sh|yaml)", page.read_text()))
    paths.discard("examples/convert_jax_model_to_pytorch.py")  # openpi's
    assert [path for path in paths if not any((root / path).exists() for root in roots)] == []


def test_the_public_names_exist():
    rows = re.findall(r"^\| (`.*?) \| (`.*) \|", (ROOT / "docs/python.md").read_text().split("## Other")[1], re.M)
    assert rows
    for modules, groups in rows:
        for module, names in zip(re.findall(r"`(.*?)`", modules), groups.split(";"), strict=True):
            for name in re.findall(r"`(.*?)`", names):
                assert hasattr(importlib.import_module(f"paddle_embodied.{module}"), name), (module, name)


def test_the_layout_of_the_manual_reads_what_it_writes(tmp_path):
    (layout,) = (code for _, code in code_blocks("docs/extending.md") if "class LabLayout" in code)
    (tmp_path / "lab.py").write_text(layout)
    script = """
paddle-embodied train -c examples/extension/mlp_policy.yaml --train-iters 2 --output-dir run
paddle-embodied export run --import examples/extension/mlp_policy --import lab.py --layout lab --out out
PYTHONPATH=examples/extension python - <<'END'
import lab, numpy as np, paddle_embodied
ours, theirs = map(paddle_embodied.load_policy, ("run", "out"))
images = dict.fromkeys(ours.metadata["robots"]["dummy"]["cameras"], np.full((64, 64, 3), 9, np.uint8))
seen = {"images": images, "state": np.ones(8), "prompt": ""}
np.testing.assert_allclose(theirs.infer(seen)["actions"], ours.infer(seen)["actions"], atol=1e-6)
END"""
    status, output = finish(start_script(script, tmp_path))
    assert status == 0, output
