"""Score the verdicts of `rayreplay check` on seeded jobs with a planted fault, or with none.

    python benchmarks/accuracy.py                            1,000 jobs
    python benchmarks/accuracy.py --form dumps --fault skip  only some of them
    python benchmarks/accuracy.py --seed 17 --keep job17     one job, with its files in job17/17
    python benchmarks/accuracy.py --peer PYTHON              also score fr_trace; PYTHON must have PyTorch

docs/accuracy.md gives the method. Exits with 1 if a target is missed.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).parent.parent))

from tests.jobs.inputs import write_input
from tests.jobs.scenarios import kind_of, scenario
from tests.jobs.scoring import Answer, Truth, check, mark

DUMPS, ONE_STAGE = "form: dumps", "stages: one"
MARKS = ("right", "silent", "wrong")


class Result(NamedTuple):
    seed: int
    description: str
    categories: tuple[str, ...]
    """The rows of the table that this job counts towards."""
    truth: Truth
    answer: Answer


def run(seed: int, folder: Path) -> Result:
    made = scenario(seed)
    folder.mkdir(parents=True)
    truth = write_input(made, folder)
    size = next(f"up to {limit:>5,}" for limit in (16, 64, 256, 1024) if made.size <= limit)
    categories = (
        "all",
        f"form: {made.form}",
        f"fault: {made.fault}",
        f"damage: {made.damage}",
        f"ranks: {size}",
        ONE_STAGE if made.program.shape.stages == 1 else "stages: several",
    )
    return Result(seed, str(made), categories, truth, check(folder))


def tally(results: list[Result]) -> Counter:
    counts: Counter = Counter()
    for result in results:
        truth, answer = result.truth, result.answer
        given = mark(truth, answer)[0]
        named = given == "right" and truth.names == "rank"
        counts.update(
            jobs=1,
            suffice=int(truth.suffices),
            right=int(truth.suffices and given == "right"),
            wrong=int(given == "wrong"),
            named=int(named),
            cause=int(named and answer.cause in truth.causes),
            named_anyway=int(given == "right" and not truth.suffices and bool(answer.ranks)),
            sound_blamed=int(given == "wrong" and truth.outcome != "failed"),
        )
    return counts


def print_miss(result: Result) -> None:
    given, reason = mark(result.truth, result.answer)
    if given != "right":
        print(f"{given:<6} seed {result.seed}: {reason}. {result.description}")
        print(f"       culprits {sorted(result.answer.ranks)[:8]}: {result.answer.message[:200]}", flush=True)


def print_table(rows: dict[str, list[Result]]) -> None:
    print(f"\n{'':<22}{'jobs':>7}{'suffice':>9}{'right':>7}{'%':>7}{'wrong':>7}")
    for name, results in rows.items():
        counts = tally(results)
        share = f"{100 * counts['right'] / counts['suffice']:.1f}" if counts["suffice"] else "-"
        print(
            f"{name:<22}{counts['jobs']:>7}{counts['suffice']:>9}{counts['right']:>7}{share:>7}{counts['wrong']:>7}"
        )


def compare_with_fr_trace(python: str, results: list[Result], root: Path) -> None:
    """fr_trace prints a report for each call that does not match, so it is scored in two ways."""
    done = subprocess.run(
        [python, Path(__file__).with_name("fr_trace_answers.py")],
        input="".join(f"{root / str(result.seed)}\n" for result in results),
        stdout=subprocess.PIPE,
        text=True,
        timeout=120 + 70 * len(results),
    )
    if done.returncode:
        sys.exit(f"{python} could not run fr_trace. It needs a recent PyTorch, and tabulate.")
    rows: dict[str, list[Result]] = {
        "rayreplay": results,
        "fr_trace, first report": [],
        "fr_trace, best report": [],
    }
    errors = 0
    for result, line in zip(results, done.stdout.splitlines(), strict=True):
        found = json.loads(line)
        errors += bool(found["error"])
        answers = [Answer("failed", ranks=frozenset(ranks)) for ranks in found["reports"]]
        answers = answers or [Answer(None if found["error"] else "no_fault")]
        best = min(answers, key=lambda answer: MARKS.index(mark(result.truth, answer)[0]))
        rows["fr_trace, first report"].append(result._replace(answer=answers[0]))
        rows["fr_trace, best report"].append(result._replace(answer=best))
    print_table(rows)
    without_pipeline = {
        name: [each for each in row if ONE_STAGE in each.categories] for name, row in rows.items()
    }
    print("\nOf those, the jobs with one stage:", end="")
    print_table(without_pipeline)
    print(f"\nfr_trace ended with an exception on {errors} of the {len(results)} jobs.")


def meets_targets(results: list[Result]) -> bool:
    counts = tally(results)
    print(
        f"\nThe cause is right for {counts['cause']} of the {counts['named']} culprits that had to be named."
    )
    print(
        f"{counts['named_anyway']} more culprits are named rightly from input that is not held to suffice.\n"
    )
    targets = {
        "at least 98% right where the input suffices": counts["right"] >= 0.98 * counts["suffice"],
        "at most 0.2% wrong": counts["wrong"] <= 0.002 * counts["jobs"],
        "no healthy or cancelled job blamed": not counts["sound_blamed"],
    }
    for name, met in targets.items():
        print(f"{'met   ' if met else 'MISSED'} {name}")
    return all(targets.values())


def chosen_seeds(options: argparse.Namespace) -> list[int]:
    wanted = (options.fault, options.form, options.damage)
    return [
        seed
        for seed in options.seed or range(options.first, options.first + options.jobs)
        if all(not choices or kind in choices for kind, choices in zip(kind_of(seed), wanted, strict=True))
    ]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--jobs", type=int, default=1000, help="how many seeds to go through")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--seed", type=int, nargs="+", help="these seeds instead")
    for name in ("fault", "form", "damage"):
        parser.add_argument(f"--{name}", nargs="+", help=f"only jobs with one of these as their {name}")
    parser.add_argument(
        "--keep", type=Path, help="keep each job's files here, in a folder named after its seed"
    )
    parser.add_argument(
        "--peer", metavar="PYTHON", help="a Python with PyTorch, to score fr_trace on the dumps"
    )
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        root, results = options.keep or Path(temporary), []
        for seed in chosen_seeds(options):
            folder = root / str(seed)
            if folder.exists():
                sys.exit(f"{folder} exists already")
            results.append(run(seed, folder))
            print_miss(results[-1])
            if not options.keep and not (options.peer and DUMPS in results[-1].categories):
                shutil.rmtree(folder)
        names = sorted({name for result in results for name in result.categories})
        print_table({name: [result for result in results if name in result.categories] for name in names})
        if options.peer:
            compare_with_fr_trace(options.peer, [each for each in results if DUMPS in each.categories], root)
    sys.exit(not meets_targets(results))


if __name__ == "__main__":
    main()
