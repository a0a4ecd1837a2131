"""How often `ab` is wrong, on seeded timings that drift by 5% or more. It needs neither Ray nor a GPU.

python -m benchmarks.ab        (from the repository's root)
"""

import numpy as np

from tests.results.test_rounds import DRIFTS, simulate

COMPARISONS = 2000


def main() -> None:
    for drift in DRIFTS:
        rng = np.random.default_rng(0)
        equal = [simulate(rng, drift, 1.0) for _ in range(COMPARISONS)]
        slower = [simulate(rng, drift, 1.03) for _ in range(COMPARISONS)]
        false_alarms = np.mean([change.conclusion in ("slower", "faster") for change, _ in equal])
        detected = np.mean([change.conclusion == "slower" for change, _ in slower])
        rounds = np.median([rounds for _, rounds in equal + slower])
        print(f"{drift}: {false_alarms:.1%} false alarms, {detected:.1%} detect 3%, {rounds:.0f} rounds")


if __name__ == "__main__":
    main()
