"""Puts the hypotheses on calls in the order of the job, and merges those with one cause."""

from dataclasses import replace

from rayreplay.columns.grouped import group_by
from rayreplay.diagnose.facts import JobFacts
from rayreplay.diagnose.hypothesis import MOST_LINES, Hypothesis, Weight
from rayreplay.findings import name_ranks
from rayreplay.units import plural

_MOST_FINDINGS = 32


def order_call_faults(facts: JobFacts, hypotheses: list[Hypothesis]) -> list[Hypothesis]:
    """The faults, and then the remarks on the job as a whole.

    Errors come before warnings, then earlier steps before later ones, then faults that hold up more ranks.
    """
    faults = [hypothesis for hypothesis in hypotheses if hypothesis.row >= 0]
    faults.sort(
        key=lambda fault: (
            fault.severity != "error",
            int(facts.order.step_of(fault.row)),
            -fault.weight,
            -len(fault.waiting.difference(fault.culprits)),
            facts.order.call[fault.row],
        )
    )
    faults = _merge_repeats(facts, faults)
    if facts.unexamined:
        more = plural(facts.unexamined, "more faulty group call")
        faults[0].details.append(f"The log has {more}, not looked into.")
    if len(faults) > _MOST_FINDINGS:
        faults[_MOST_FINDINGS - 1 :] = _summarise(faults[_MOST_FINDINGS - 1 :])
    # Suspects clear all other ranks. But where peers were guessed, others may be the ones that lack calls.
    if facts.matching.pairing_is_guessed or facts.matching.is_inferred_excerpt:
        for fault in faults:
            if fault.severity == "error" and fault.weight == Weight.SYMPTOM:
                fault.suspects = ()
    # A rank that is the culprit of an error is not listed as waiting for another.
    certain = {rank for fault in faults if fault.severity == "error" for rank in fault.culprits}
    for fault in faults:
        fault.waiting -= certain
    return faults + [hypothesis for hypothesis in hypotheses if hypothesis.row < 0]


def _merge_repeats(facts: JobFacts, faults: list[Hypothesis]) -> list[Hypothesis]:
    """A rank with a wrong count in each of 100 iterations gets one finding, which mentions the other 99."""
    kept: list[Hypothesis] = []
    blamed: dict[int, int] = {}
    repeats: dict[int, list[Hypothesis]] = {}
    for fault in faults:
        parties = fault.culprits or fault.suspects
        known = [blamed[rank] for rank in parties if rank in blamed]
        # After a rank's wrong call, its communicator's later calls are out of step, other ranks' too.
        follows = any(facts.rows.comm[kept[index].row] == facts.rows.comm[fault.row] for index in known)
        if known and (not fault.culprits or len(known) == len(parties) or follows):
            repeats.setdefault(min(known), []).append(fault)
        else:
            blamed |= {rank: len(kept) for rank in parties if rank not in blamed}
            kept.append(fault)
    operation = facts.operations.of_row
    for index, merged in repeats.items():
        kept[index].waiting.update(*(fault.waiting for fault in merged))
        if later := [fault for fault in merged if operation[fault.row] != operation[kept[index].row]]:
            kept[index].details.append(
                f"The same ranks are party to {plural(len(later), 'later fault')}, starting with "
                f"{facts.words.place(later[0].row)} ({later[0].kind})."
            )
    return kept


def _summarise(faults: list[Hypothesis]) -> list[Hypothesis]:
    """One `more-faults` hypothesis for all those of each kind and severity."""
    merged = []
    for (kind, severity), alike in group_by(faults, lambda fault: (fault.kind, fault.severity)).items():
        culprits = {rank for fault in alike for rank in fault.culprits}
        message = f"{plural(len(alike), 'more fault')} of this kind, by {name_ranks(culprits)}."
        shown = [fault.shown[0] for fault in alike[:MOST_LINES]]
        waiting = {rank for fault in alike for rank in fault.waiting}
        details = [fault.message for fault in alike[:MOST_LINES]]
        summary = Hypothesis(kind, message, shown, alike[0].row, culprits, waiting, severity, details)
        merged.append(replace(summary, rule="more-faults"))
    return merged
