"""A script gives the result of one process, or stops with a message that names its line and the mend."""

import re

import pytest

from unittests.distributed import loss_forms
from unittests.distributed.ordinary_scripts import LOSS_WORDS, SCRIPTS
from unittests.launching import ROOT, run_cases

FORMS = ["one line", "0", "1", "2", "3"]
REFUSED = {  # the script, the forms that refuse it, and what the message must say
    "Thawing a layer that was frozen from the start": (FORMS[1:], "0.weight was frozen .* Freeze it afterwards"),
}
MEND = r'.*enable_auto_dp\(loss="mean"\) or loss="sum", or use dist.global_mean'
ALWAYS_REFUSED = {
    "refused_second_pass_without_training": r"no backward pass followed.* paddle.no_grad\(\)",
    "refused_own_learning_rates": "different learning rates",
    "refused_weights_that_come_apart": "weights have come apart",
    "refused_skipping_on_one_rank": "different batches",
    **{f"{name} without loss=": MEND for name in LOSS_WORDS},
    **{f"loss: {name}": words + MEND for name, (_, words) in loss_forms.REFUSED.items()},
}


@pytest.fixture(scope="module", params=[2, 3])
def table(request, tmp_path_factory):
    """Script -> for each rank, its cells."""
    return run_cases(ROOT / "unittests/distributed/script_table.py", request.param, tmp_path_factory.mktemp("table"))


def is_refused(cell, words):
    return isinstance(cell, str) and re.match(rf"\w+\.py, line \d+: .*{words}", cell)


def is_equal(cell):
    return isinstance(cell, float) and cell <= 1e-5


def test_each_cell_is_equal_to_one_process_or_refused_by_name(table):
    assert table.keys() >= SCRIPTS.keys() | loss_forms.ROWS.keys()
    faults = {}
    for name, ranks in table.items():
        forms, words = REFUSED.get(name, (FORMS if name in ALWAYS_REFUSED else [], ALWAYS_REFUSED.get(name)))
        for cells in ranks:
            for form, cell in zip(FORMS, cells, strict=name in SCRIPTS):
                if not (is_refused(cell, words) if form in forms else is_equal(cell)):
                    faults[name, form] = cell
    assert faults == {}


def test_the_manual_gives_this_tables_size_and_the_rows_that_need_a_word():
    manual = (ROOT / "docs/scripts.md").read_text()
    assert f"{len(SCRIPTS)} ordinary scripts" in manual
    assert dict(re.findall(r'^\| (.+?) \| `loss="(\w+)"`', manual, re.MULTILINE)) == LOSS_WORDS
    assert all(f"| {name} |" in manual for name in REFUSED)
