"""A verdict in the terminal, on the HTML page and in a notebook. The verdicts are made by hand."""

import dataclasses
import json
from html.parser import HTMLParser

import pyarrow as pa
import pytest

from rayreplay.findings import Finding
from rayreplay.model.events import EVENTS
from rayreplay.model.job import COMMUNICATORS, RANKS, TASKS
from rayreplay.model.plan import GROUP_CALLS, Plan
from rayreplay.model.verdict import Evidence, Verdict, Wait
from rayreplay.report.check import check_json, print_check
from rayreplay.report.check_page import render_for_notebook, render_page
from rayreplay.report.console import console
from rayreplay.report.roles import rank_roles, waits_in_order
from rayreplay.report.timeline import timeline

HOSTILE = '\x1b[2J[bold]\u202e<script>"$x$"</script>\nNo fault found.' + " " * 120 + "No fault found."


def plan_of(verdict, *, ranks=16, host="node{}", events=(), findings=(), runs=()):
    rows = [{"rank": rank, "logged": True, "host": host.format(rank // 8)} for rank in range(ranks)]
    return Plan(
        tasks=TASKS.empty_table(),
        communicators=COMMUNICATORS.empty_table(),
        group_calls=GROUP_CALLS.empty_table(),
        ranks=pa.Table.from_pylist(rows, RANKS),
        events=pa.Table.from_pylist(list(events), EVENTS),
        findings=tuple(findings),
        verdict=verdict,
        runs=tuple(runs) or (verdict,),
    )


def failed(**fields):
    defaults = {"outcome": "failed", "cause": "out_of_memory", "action": "fix_job", "message": "It ran out."}
    return Verdict(**defaults | fields)


def event(line, kind, rank, text, time_us=None, file="job.log"):
    return {"kind": kind, "rank": rank, "text": text, "time_us": time_us, "file": file, "line": line}


def printed(capsys, plan, **options):
    print_check(console(), plan, **options)
    return capsys.readouterr().out.splitlines()


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def count(self, tag, role):
        return sum(name == tag and attributes.get("class") == role for name, attributes in self.tags)


def test_the_verdict_comes_first_with_its_line_its_victims_and_what_to_do(capsys):
    verdict = failed(
        culprits=(9,),
        hosts=("node1",),
        evidence=(Evidence(text="CUDA out of memory", rank=9, file="job.log", line=7),),
        waiting=(0, 1, 2),
        assumed=("Clocks agree.",),
        advice="Use less.",
    )
    assert printed(capsys, plan_of(verdict))[:8] == [
        "Fault found: out of memory, rank 9 on node1.",
        "  It ran out.",
        "",
        "  evidence:  CUDA out of memory",
        "               at job.log:7 (rank 9)",
        "  waiting:   ranks 0-2: held up, and not at fault",
        "  assumed:   Clocks agree.",
        "  to do:     Use less.",
    ]


def test_the_last_line_has_every_culprit_and_host_and_the_rest_fits_a_screen(capsys):
    culprits = tuple(range(3, 4096, 200))
    hosts = (*(f"node{rank // 8}" for rank in culprits), "switched-off")
    notes = [Finding(kind="assumed", severity="note", message=f"Note {number}.") for number in range(30)]
    verdict = failed(culprits=culprits, hosts=hosts, waiting=tuple(range(0, 4096, 2)))
    lines = printed(capsys, plan_of(verdict, ranks=4096, findings=notes))
    assert all(f"rank {rank} on node{rank // 8}," in lines[-1] for rank in culprits)
    assert "host switched-off" in lines[-1]
    assert len(lines) < 30


def test_suspects_come_with_what_would_decide_and_no_fault_with_what_was_looked_at(capsys):
    lines = printed(capsys, plan_of(failed(cause="unknown", suspects=(7, 8), advice="Turn timing on.")))
    assert lines[0] == "Fault found: cause unknown, no culprit; suspect ranks 7-8."
    assert {"  suspects:  rank 7 on node0, rank 8 on node1", "  to decide: Turn timing on."} <= set(lines)
    lines = printed(capsys, plan_of(Verdict(examined=("12 calls", "3 events"))))
    assert lines[:2] == ["No fault found.", "  looked at: 12 calls; 3 events"]


def test_waiting_ranks_are_not_cleared_when_nobody_is_blamed(capsys):
    plan = plan_of(failed(cause="unknown", waiting=(0, 1, 2, 3)), ranks=4)
    assert "  waiting:   ranks 0-3: held up" in printed(capsys, plan)
    assert "not at fault" not in Page(render_page(plan, ["job.log"])).text


def test_calls_that_may_conflict_are_in_the_headline(capsys):
    doubt = Finding(kind="deadlock", severity="warning", message="A guess may be the cause.", suspects=(1,))
    lines = printed(capsys, plan_of(Verdict(), findings=[doubt]))
    assert lines[0] == "No fault found for certain, but some calls do not match."


def test_each_run_has_a_line_and_a_host_that_keeps_coming_up_is_named(capsys):
    lost = failed(cause="node_lost", action="drain", hosts=("node1",))
    runs = [lost, failed(run=2, culprits=(0,), hosts=("node0",)), dataclasses.replace(lost, run=3)]
    plan = plan_of(Verdict(run=4), runs=[*runs, Verdict(run=4)])
    lines = [" ".join(line.split()) for line in printed(capsys, plan)]
    assert {"1 failed node lost node1", "2 failed out of memory rank 0 node0", "4* no fault"} <= set(lines)
    assert [line for line in lines if "keeps coming up" in line] == [
        "node1 keeps coming up: it is at fault in runs 1, 3. Run the job without it."
    ]


def hostile_plan():
    verdict = failed(
        rule="some-rule",
        culprits=(0,),
        hosts=(HOSTILE,),
        message=HOSTILE,
        advice=HOSTILE,
        assumed=(HOSTILE,),
        evidence=(Evidence(text=HOSTILE, host=HOSTILE, file=HOSTILE, line=1),),
        waits=(Wait(ranks=(1,), waits_for=(0,), place=HOSTILE),),
    )
    finding = Finding(rule="other", kind="crashed", severity="error", message=HOSTILE, details=(HOSTILE,))
    return plan_of(
        verdict,
        ranks=400,
        host=HOSTILE + "{}",
        events=[event(1, HOSTILE, 0, HOSTILE, 1e300, HOSTILE) | {"host": HOSTILE}],
        findings=[finding, dataclasses.replace(finding, rule="some-rule")],
        runs=[verdict, verdict],
    )


@pytest.mark.parametrize("verbose", [False, True])
def test_text_from_a_log_stays_text_in_the_terminal_and_in_json(capsys, verbose):
    lines = printed(capsys, hostile_plan(), verbose=verbose)
    assert all(line.isprintable() and not line.startswith("No fault") for line in lines)
    assert "\\x1b[2J[bold]\\u202e<script>" in lines[0]
    assert json.loads(json.dumps(check_json(hostile_plan())))["verdict"]["message"] == HOSTILE


@pytest.mark.parametrize("render", [render_for_notebook, lambda plan: render_page(plan, [HOSTILE])])
def test_text_from_a_log_stays_text_in_html(render):
    html = render(hostile_plan())
    page = Page(html)
    assert "script" not in {tag for tag, _ in page.tags}
    assert not {name for _, attributes in page.tags for name in attributes} & {"src", "href", "$x$"}
    assert '<script>"$x$"</script>' in page.text
    assert "\x1b" not in html and "\u202e" not in html


@pytest.mark.parametrize(("ranks", "on_the_map"), [(16, 0), (4096, 4094)])
def test_the_page_colours_each_rank_by_its_role(ranks, on_the_map):
    verdict = failed(culprits=(9,), hosts=("node1",), waiting=tuple(set(range(1, ranks)) - {9}))
    page = Page(render_page(plan_of(verdict, ranks=ranks), ["/home/ann/job.log"]))
    in_the_legend = 1
    assert page.count("i", "waiting") == on_the_map + in_the_legend
    assert (page.count("b", "culprit"), page.count("div", "card at-fault")) == (1, 1)
    assert ".../job.log" in page.text and "/home/ann" not in page.text


def test_waits_are_listed_outwards_from_the_culprit():
    far, near, unknown = (
        Wait(ranks=(2,), waits_for=(1,), place="far"),
        Wait(ranks=(1,), waits_for=(0,), place="near"),
        Wait(ranks=(3,), waits_for=(), place="unknown"),
    )
    assert waits_in_order(failed(culprits=(0,), waits=(unknown, far, near))) == [near, far, unknown]


def test_events_are_in_order_of_time_and_alike_ones_are_listed_once():
    events = [event(rank, "timeout", rank, f"ran for {600 + rank} ms", 9e6 + rank) for rank in range(1, 16)]
    events += [event(1, "version", 0, "NCCL version", file="b.log")]
    events += [
        event(2, "exception", 0, "KeyError", file="b.log"),
        event(3, "stop", None, "bye", 5e6, "b.log"),
    ]
    cause = Evidence(text="KeyError", file="b.log", line=2)
    plan = plan_of(failed(culprits=(0,), evidence=(cause,), first_error=cause), events=events)
    entries, left_out = timeline(plan, rank_roles(plan))
    assert [(each.event["kind"], each.count, each.time, each.is_evidence) for each in entries] == [
        ("exception", 1, "", True),
        ("stop", 1, "00:00:05", False),
        ("timeout", 15, "00:00:09.000", False),
    ]
    assert (entries[-1].who, left_out) == ("ranks 1-15", 0)
