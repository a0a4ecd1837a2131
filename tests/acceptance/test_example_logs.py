"""Every bundled log reads as expected.json, which a separate script counted, says that it should."""

import json
import re
from collections import Counter

import pytest
from click.testing import CliRunner

from rayreplay.api.trace import load
from rayreplay.cli import main
from tests import TRACES
from tests.jobs import rules

EXPECTED = json.loads((TRACES / "expected.json").read_text())


@pytest.mark.parametrize("case", EXPECTED)
def test_counts_and_verdict(case):
    expected, logs = EXPECTED[case], TRACES / case / "logs"
    result = CliRunner().invoke(main, ["check", "--json", str(logs)])
    report = json.loads(result.stdout)
    counts = [key for key in ("ranks", "communicators", "tasks", "group_calls") if key in expected]
    assert {key: report[key] for key in counts} == {key: expected[key] for key in counts}
    functions = {name.replace("AlltoAll", "AllToAll"): n for name, n in expected["functions"].items()}
    assert Counter(load(logs).tasks["func"].to_pylist()) == functions
    errors = [finding for finding in report["findings"] if finding["severity"] == "error"]
    if "fault" in expected:
        assert errors == report["findings"][:1]
        assert {key: errors[0][key] for key in ("kind", "culprits")} == expected["fault"]
        assert (result.exit_code, report["skipped"] > 0) == (1, True)
    else:
        assert (result.exit_code, errors, report["skipped"]) == (0, [], 0)


def test_a_log_without_init_lines_warns_that_its_communicators_are_inferred():
    findings = load(TRACES / "fsdp_tp_coll_only" / "logs").findings
    assert ("inferred-communicators", "warning") in [(found.rule, found.severity) for found in findings]


def test_uneven_all_to_all_is_recognised_without_op_counts(tmp_path):
    original = TRACES / "pipe_moe" / "logs" / "job.log"
    (tmp_path / "job.log").write_text(re.sub(r"opCount \w+", "opCount 0", original.read_text()))
    trace = load(tmp_path)
    uneven = [each.group_calls["name"].to_pylist().count("AllToAllv") for each in (load(original), trace)]
    assert uneven[0] == uneven[1] > 0
    assert trace.group_calls["skipped"].null_count == len(trace.group_calls)
    assert rules(trace) == ["inferred-groups"]
