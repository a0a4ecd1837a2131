"""The summary, the HTML page, the plots and the notebook views of results."""

import base64
import io
import json
import subprocess
import sys
from collections import defaultdict
from html.parser import HTMLParser

import numpy as np
import pyarrow as pa
import pytest
from click.testing import CliRunner
from rich.console import Console

from rayreplay.api.results import Results, compare
from rayreplay.cli import main
from rayreplay.collectives import Func
from rayreplay.findings import Finding
from rayreplay.model.run_info import Restart
from rayreplay.report.notebook import table_html
from rayreplay.report.overview import status_line
from rayreplay.report.page import render_page
from rayreplay.report.style import Plot
from rayreplay.report.summary import print_summary
from rayreplay.report.text_table import format_number
from tests.jobs import Call
from tests.replays import make_plan, make_rows
from tests.results.runs import make_result

HOSTILE = '<script>alert(1)</script>[bold]$\\frac{$\x1b[2J"><img src=x>{{7*7}}\nFailed group calls: 99'
SHOWN = HOSTILE.replace("\x1b", "\\x1b").replace("\n", "\\n")


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.links, self.pieces = set(), [], []
        self.feed(html)
        self.text = "".join(self.pieces)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.links += [value for name, value in attrs if name in ("src", "href")]

    def handle_data(self, data):
        self.pieces.append(data)


def report(*args):
    return CliRunner().invoke(main, ["report", *map(str, args)])


def test_the_summary_ends_with_the_old_tools_lines(tmp_path):
    plan = make_plan(
        [Call(count=250_000), Call(skipped="missing"), Call(count=250_000)], recorded_us=[900] * 3
    )
    restarts = [Restart(repeat=1, call=2, reason="rank 3 died")]
    make_result(plan, make_rows(plan, 3), out=tmp_path, shared_gpu=True, restarts=restarts)
    output = report(tmp_path).stdout
    assert output.splitlines()[-4:] == [
        "Executed group calls: 2",
        "Skipped group calls: 1",
        "Failed group calls: 0",
        "Execution Time: 1.250000 seconds",
    ]
    flat = " ".join(output.split())
    assert "AllReduce 4 976.6 KiB 2 100 us 100 us 100 us 0% 900 us 10.0 15.0 100.0%" in flat
    for words in (
        "node0 0-3",
        "correctness only",
        "Skipped (1 missing)",
        "call 2 of repetition 1: rank 3 died",
    ):
        assert words in flat
    assert "\x1b" not in output
    printed = json.loads(report(tmp_path, "--json").stdout)
    keys = ("ranks", "communicators", "tasks", "group_calls", "skipped", "backend", "executed", "failed")
    assert [printed[key] for key in keys] == [4, 1, 12, 3, 1, "gpu", 2, 0]
    assert printed["restarts"] == [{"repeat": 1, "call": 2, "reason": "rank 3 died"}]


@pytest.mark.parametrize(
    ("value", "text"),
    [(0, "0"), (0.0000489, "0.000049"), (0.0123, "0.0123"), (9.996, "10.0"), (1234.5, "1,234")],
)
def test_numbers_keep_their_significant_digits(value, text):
    assert format_number(value) == text


def test_a_narrow_terminal_loses_columns_and_breaks_no_number():
    plan = make_plan([Call(Func.ReduceScatter, 1 << 18)])
    result = make_result(plan, make_rows(plan, 20), backend="cpu", options={"repeat": 50}, complete=False)

    def shown(width):
        terminal = Console(file=io.StringIO(), force_terminal=True, color_system=None, width=width, height=24)
        print_summary(terminal, result)
        return terminal.file.getvalue()

    assert max(map(len, shown(72).splitlines())) <= 72
    assert "would show algbw, p99" in shown(72) and "busbw" in shown(72)
    assert "would show" not in shown(120) and "in 20 of 50 repetitions" in shown(120)


def test_the_status_line_claims_only_what_was_checked():
    plan = make_plan([Call()])
    stuck = Finding(kind="stuck", severity="error", message="hung")
    assert status_line(make_result(plan)).title == "Passed"
    assert "No data was checked" in status_line(make_result(plan, make_rows(plan, checked=0))).sentence
    assert status_line(make_result(plan, complete=False)).title == "Unfinished"
    assert status_line(make_result(plan, findings=[stuck], complete=False)).title == "Stuck"
    assert status_line(make_result(make_plan([Call(skipped="missing")]))).title == "Nothing replayed"


@pytest.fixture(scope="module")
def hostile(tmp_path_factory):
    plan = make_plan(
        [Call()] * 15, file=HOSTILE, name=HOSTILE, algorithm=[HOSTILE] * 15, recorded_us=[7] * 15
    )
    rows = make_rows(
        plan, 1, lambda keys: 100.0 + 9000 * (keys.rank != 2), wrong=lambda keys: 1 * (keys.call == 0)
    )
    return make_result(
        plan,
        rows,
        out=tmp_path_factory.mktemp("hostile"),
        backend="cpu",
        host=HOSTILE,
        inputs=[HOSTILE],
        environment={HOSTILE: HOSTILE},
        restarts=[Restart(repeat=0, call=0, reason=HOSTILE)],
    )


def test_the_page_is_complete_and_offline_and_names_stay_text(hostile, tmp_path):
    (tmp_path / "link.html").symlink_to(tmp_path / "page.html")
    assert report(hostile.folder, "--html", tmp_path / "link.html").exit_code == 0
    page = Page((tmp_path / "page.html").read_text())
    assert "script" not in page.tags and page.text.count(SHOWN) >= 8 and "\x1b" not in page.text
    images = [link for link in page.links if not link.startswith("#")]
    assert len(images) == 5 and all(link.startswith("data:image/svg+xml;base64,") for link in images)
    assert not any(b"alert" in base64.b64decode(link.partition(",")[2]) for link in images)
    order = [
        "Wrong data",
        "late: rank 2",
        "say nothing about GPUs",
        "Findings",
        "Costliest calls",
        "in the job",
    ]
    order += [
        "Costliest communicators",
        "Bus bandwidth",
        "Algorithm and protocol",
        "Timeline",
        "Slow rank: 2",
    ]
    order += ["Rank-to-rank traffic", "NCCL 2.28.9"]
    assert sorted(order, key=page.text.index) == order


@pytest.mark.parametrize(
    ("given", "file", "shown"),
    [
        ("/home/secret/job.log", "/home/secret/job.log", ".../job.log"),
        ("/home/secret/ddp/logs", "/home/secret/ddp/logs/0.log", ".../ddp/logs"),
        ("s3://key:secret@bucket/logs", "s3://key:secret@bucket/logs/0.log", ".../logs"),
    ],
)
def test_the_page_does_not_say_where_the_input_lay(given, file, shown, monkeypatch):
    monkeypatch.setattr(
        "rayreplay.report.page.PLOTS", defaultdict(lambda: lambda result: Plot())
    )  # they take seconds
    plan = make_plan([Call()], file=file)
    html = render_page(make_result(plan, make_rows(plan, wrong=1), inputs=[given]))
    assert f"<h1>{shown}</h1>" in html and f"at {shown}" in html and "secret" not in html


def test_names_stay_text_in_the_terminal_and_in_notebooks(hostile):
    plain = make_result(make_plan([Call()] * 15))
    compared = CliRunner().invoke(main, ["compare", hostile.folder, hostile.folder]).stdout
    for output in (report(hostile.folder).stdout, compared):
        assert "\x1b" not in output and "\nFailed group calls: 99" not in output
    assert SHOWN in report(hostile.folder).stdout
    views = [Results(hostile), Results(hostile).findings, compare(Results(plain), Results(hostile))]
    for html in [*(view._repr_html_() for view in views), table_html(pa.table({HOSTILE: [HOSTILE]}))]:
        page = Page(html)
        assert not {"script", "img"} & page.tags and SHOWN in page.text
        assert all(piece == "$" for piece in page.pieces if "$" in piece)


def test_a_large_replay_stays_small(tmp_path):
    rng = np.random.default_rng(0)
    comms = [range(1024), *((rank, rank + 512) for rank in range(512))]
    funcs = [Func.AllReduce, Func.AllGather, Func.ReduceScatter]
    calls = [Call(funcs[n % 3], int(2 ** rng.uniform(4, 24)), n % 513) for n in range(20_000)]
    plan = make_plan(calls, comms)
    rows = make_rows(plan, 1, lambda keys: rng.lognormal(4, 1, len(keys.call)), wrong=1)
    result = make_result(plan, rows, out=tmp_path)
    assert len(render_page(result).encode()) < 2e6
    assert len(report(tmp_path).stdout.splitlines()) < 300
    assert len(Results(result)._repr_html_()) < 40_000


def test_a_timeline_of_mostly_idle_ranks_is_not_blank():
    plan = make_plan(
        [Call(Func.AllReduce, 8, n % 32) for n in range(32_000)], [(rank,) for rank in range(32)]
    )
    pixels = (
        Results(make_result(plan, make_rows(plan, 1, 10.0))).plot_timeline().axes[0].images[0].get_array()
    )
    assert pixels.min() < 0.5


@pytest.mark.parametrize(
    ("call", "ranks", "time_us"),
    [(Call(skipped="missing"), 2, 1.0), (Call(count=0), 2, 0.0), (Call(), 1, 3.0)],
)
def test_degenerate_replays_have_a_page_and_plots(call, ranks, time_us):
    plan = make_plan([call], [range(ranks)])
    result = make_result(plan, make_rows(plan, 1, time_us), mode="overlap")
    assert status_line(result).title in Page(render_page(result)).text
    assert "No rank has data" in Results(result).plot_traffic().texts[0].get_text()
    assert "not looked for" in Results(result).plot_lateness().texts[0].get_text()


def test_plots_draw_the_data_and_carry_the_caveat():
    plan = make_plan([Call(count=250_000), Call(Func.Send, 1000, root=3), Call(count=500_000)])
    results = Results(make_result(plan, backend="cpu"))
    bandwidth = results.plot_bandwidth()
    assert bandwidth.axes[0].lines[0].get_xydata().tolist() == [[1e6, 15], [2e6, 30]]
    assert "cpu backend" in bandwidth.get_suptitle() and bandwidth._repr_png_().startswith(b"\x89PNG")
    assert [bar.get_width() for bar in results.plot_costs().axes[0].patches] == pytest.approx([1 / 3] * 3)
    middle = results.plot_timeline().axes[0].images[0].get_array()[:, 500]
    assert (middle.min(axis=1) < 0.9).tolist() == [True, False, False, True]


def test_an_unwritable_page_gets_a_clear_error(tmp_path):
    make_result(make_plan([Call(skipped="missing")]), out=tmp_path)
    done = report(tmp_path, "--html", tmp_path / "absent" / "page.html")
    assert done.exit_code == 2 and "cannot write" in done.stderr


def test_summaries_and_notebook_tables_import_no_heavy_library():
    script = (
        "import sys, rayreplay.api.results, rayreplay.cli.report, rayreplay.cli.compare\n"
        "print({'ray', 'matplotlib', 'jinja2', 'scipy'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True, timeout=120) == "set()\n"
