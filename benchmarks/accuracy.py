"""Score the verdicts of `rayreplay check` on seeded jobs with a planted fault, or with none.

    python benchmarks/accuracy.py                            1,000 jobs
    python benchmarks/accuracy.py --form dumps --fault skip  only some of them
    python benchmarks/accuracy.py --seed 17 --keep job17     one job, with its files in job17/17
    python benchmarks/accuracy.py --peer PYTHON              also score fr_trace; PYTHON must have PyTorch

docs/accuracy.md gives the method. Exits with 1 if a target is missed.
"""

import argparse
import shutil
import sys
import tempfile
from collections import Counter, defaultdict
from pathlib import Path
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).parent.parent))

from tests.jobs.inputs import write_input
from tests.jobs.scenarios import kind_of, scenario
from tests.jobs.scoring import Answer, Truth, check, mark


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


def print_misses(results: list[Result]) -> None:
    for result in results:
        given, reason = mark(result.truth, result.answer)
        if given != "right":
            print(f"{given:<6} seed {result.seed}: {reason}. {result.description}")
            print(f"       culprits {sorted(result.answer.ranks)[:8]}: {result.answer.message[:200]}")


def print_table(rows: dict[str, list[Result]]) -> None:
    print(f"\n{'':<22}{'jobs':>7}{'suffice':>9}{'right':>7}{'%':>7}{'wrong':>7}")
    for name, results in rows.items():
        counts = tally(results)
        share = f"{100 * counts['right'] / counts['suffice']:.1f}" if counts["suffice"] else "-"
        print(
            f"{name:<22}{counts['jobs']:>7}{counts['suffice']:>9}{counts['right']:>7}{share:>7}{counts['wrong']:>7}"
        )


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
    options = parser.parse_args()
    results, rows = [], defaultdict(list)
    with tempfile.TemporaryDirectory() as temporary:
        for seed in chosen_seeds(options):
            folder = (options.keep or Path(temporary)) / str(seed)
            if folder.exists():
                sys.exit(f"{folder} exists already")
            results.append(run(seed, folder))
            print_misses(results[-1:])
            if not options.keep:
                shutil.rmtree(folder)
    for result in results:
        for category in result.categories:
            rows[category].append(result)
    print_table(dict(sorted(rows.items())))
    sys.exit(not meets_targets(results))


if __name__ == "__main__":
    main()
