"""The verdict as HTML, for `check --html` and for notebooks. It has no script and nothing to fetch."""

from collections.abc import Sequence
from typing import Any

from markupsafe import Markup

from rayreplay.findings import name_ranks
from rayreplay.model.plan import Plan
from rayreplay.report import roles, templating, verdict
from rayreplay.report.diagnosis import headline, traffic_tables
from rayreplay.report.findings import finding_lines, place, shortened
from rayreplay.report.notebook import text_html
from rayreplay.report.text_table import left_out
from rayreplay.report.timeline import timeline
from rayreplay.units import first_few

_MAX_CARDS, _MAX_RANKS_ON_A_CARD, _MAX_RANKS_ON_THE_MAP = 24, 72, 32768
_MAX_WAITS, _MAX_FINDINGS, _MAX_INPUTS = 10, 20, 3


def render_page(plan: Plan, inputs: Sequence[str]) -> str:
    template = templating.environment(inputs).get_template("check.html")
    return template.render(_content(plan), inputs=first_few(inputs, _MAX_INPUTS), headline=headline(plan))


def render_for_notebook(plan: Plan) -> str:
    """The page without its header. Its styles apply to nothing else in the notebook."""
    environment = templating.environment(())
    plain_text = environment.filters["text"]
    environment.filters["text"] = lambda text: Markup(text_html(plain_text(text)))
    return environment.get_template("check_notebook.html").render(_content(plan), headline=headline(plan))


def _content(plan: Plan) -> dict[str, Any]:
    explanation = verdict.explain(plan)
    role_of = roles.rank_roles(plan)
    hosts = roles.host_roles(plan, role_of)
    waits = roles.waits_in_order(plan.verdict)
    entries, entries_left_out = timeline(plan, role_of)
    findings = explanation.other_findings
    # A small job has a card for each host. A large one has a map, and cards for the hosts that matter.
    is_large = len(hosts) > _MAX_CARDS or any(len(host.ranks) > _MAX_RANKS_ON_A_CARD for host in hosts)
    involved = [host for host in hosts if host.role in ("culprit", "suspect")] if is_large else hosts
    cards = [host for host in involved if len(host.ranks) <= _MAX_RANKS_ON_A_CARD][:_MAX_CARDS]
    return {
        "level": verdict.level(plan),
        "title": verdict.title(plan),
        "action": plan.verdict.action,
        "explanation": explanation,
        "runs": verdict.runs_table(plan, verbose=True),
        "recurring_hosts": verdict.recurring_hosts(plan),
        "legend": roles.legend(role_of),
        "cards": cards,
        "more_cards": left_out(len(cards), len(involved), "first hosts") if cards else "",
        "map": hosts if is_large else [],
        "map_shows_ranks": len(role_of) <= _MAX_RANKS_ON_THE_MAP,
        "waits": waits[:_MAX_WAITS],
        "more_waits": left_out(_MAX_WAITS, len(waits), "places nearest to the cause"),
        "entries": entries,
        "entries_left_out": entries_left_out,
        "findings": [(finding, finding_lines(finding, False)) for finding in findings[:_MAX_FINDINGS]],
        "more_findings": left_out(_MAX_FINDINGS, len(findings), "first findings"),
        "traffic": traffic_tables(plan),
        "role_of_ranks": lambda ranks: roles.most_serious(role_of.get(rank, "other") for rank in ranks),
        "name_ranks": name_ranks,
        "place": place,
        "shortened": shortened,
    }
