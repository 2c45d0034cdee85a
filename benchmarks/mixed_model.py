"""Time compare_glmm against lme4, and write the table that the manual shows.

Run ``python -m benchmarks.mixed_model``. It needs ``Rscript`` with lme4.
"""

import os
import subprocess
import timeit
from importlib.resources import files
from pathlib import Path
from statistics import median
from typing import NamedTuple

# Both sides get one thread. numpy reads this when it is imported.
os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")

import statsmodels.api as sm

import gee_select as gs
from benchmarks.reporting import write_text

HERE = Path(__file__).parent
ROUNDS = 3
REPEATS = 5


class Case(NamedTuple):
    data: str
    formula: str
    groups: str
    family: str
    re_formula: str
    nodes: int


EPILEPSY = ("epilepsy", "seizures ~ period + treatment + baseline + age", "subject", "poisson")
CASES = [
    Case(*EPILEPSY, "1", 25),
    Case(*EPILEPSY, "period", 1),
    Case("toenail", "severe ~ month * treatment", "patient", "binomial", "1", 25),
    Case("orthodont", "distance ~ age + sex", "subject", "gaussian", "age", 1),
]


def time_ours(case: Case) -> tuple[float, float]:
    """Return the median seconds, after a first run, and the random intercept's SD."""
    data = getattr(gs.datasets, f"load_{case.data}")()
    family = getattr(sm.families, case.family.title())()
    results = sm.GEE.from_formula(case.formula, case.groups, data, family=family).fit()

    def fit() -> float:
        return gs.compare_glmm(results, case.re_formula, nodes=case.nodes).glmm.random_sd.iloc[0]

    sd = fit()
    return median(timeit.repeat(fit, number=1, repeat=REPEATS)), sd


def time_lme4(case: Case) -> tuple[float, float, str]:
    """Return the same, measured inside R, and lme4's version."""
    csv = files(gs.datasets) / f"{case.data}.csv"
    formula = f"{case.formula} + ({case.re_formula} | {case.groups})"
    command = ["Rscript", HERE / "mixed_model.R", csv, formula, case.family, case.nodes, REPEATS]
    seconds, sd, version = subprocess.check_output(list(map(str, command)), text=True).split()
    return float(seconds), float(sd), version


def main() -> None:
    lines = [
        "| Data | Random effects | Nodes | gee_select (ms) | lme4 (ms) | Speed-up "
        "| Intercept SD | lme4's |",
        "|---|---|--:|--:|--:|--:|--:|--:|",
    ]
    for case in CASES:
        # In rounds, so that a slow spell of the machine falls on both.
        rounds = [(*time_ours(case), *time_lme4(case)) for _ in range(ROUNDS)]
        ours, theirs = (median(run[place] for run in rounds) for place in (0, 2))
        _, our_sd, _, their_sd, _ = rounds[0]
        effects = "intercept" if case.re_formula == "1" else "intercept and slope"
        nodes = "exact" if case.family == "gaussian" else case.nodes
        lines.append(
            f"| {case.data} | {effects} | {nodes} | {1000 * ours:.0f} | {1000 * theirs:.0f} "
            f"| {theirs / ours:.1f}× | {our_sd:.3f} | {their_sd:.3f} |"
        )
    write_text("mixed_model", "\n".join(lines))


if __name__ == "__main__":
    main()
