"""Makes each of proofd's dependencies sick at each moment of a job, and holds proofd to its rules.

README.md, in the folder above, has the commands.
"""

import argparse
import random
import re
import signal
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

from cases import Case, Deployment, all_cases
from rig.supplies import Supplies
from runner import Outcome, run_case, warm_up
from waiting import INTERRUPTED, Interrupted


def parse_arguments() -> tuple[argparse.Namespace, list[Case]]:
    parser = argparse.ArgumentParser(prog="sweep", description=__doc__)
    option = parser.add_argument
    option("--program", type=Path, help="proofd, built with the feature fault-injection")
    option("--keys", type=Path, help="a folder of 2 KiB development keys; missing ones are made")
    option("--filter", default="", metavar="REGEX", help="only the cases whose names match")
    option("--sample", type=int, metavar="N", help="only N of those cases, drawn at random")
    option("--seed", default="1", metavar="S", help="fixes the sample, and the order of the cases")
    option("--jobs", type=int, default=8, metavar="N", help="how many cases run at once")
    option("--logs", type=Path, metavar="DIR", help="keep each case's whole logs there")
    option("--list", action="store_true", help="print the cases' names, and run none")
    args = parser.parse_args()
    if not args.list and not (args.program and args.keys):
        parser.error("--program and --keys are needed")
    if args.jobs < 1 or (args.sample is not None and args.sample < 1):
        parser.error("--jobs and --sample are to be 1 or more")
    cases = [case for case in all_cases() if re.search(args.filter, case.name)]
    if not cases:
        parser.error("no case matches --filter")
    # Shuffling also spreads the costly cases out.
    random.Random(args.seed).shuffle(cases)
    return args, cases[: args.sample]


def report(outcome: Outcome) -> None:
    verdict = "FAIL" if outcome.breaches else "ok  "
    lines = [f"{verdict} {outcome.case.name} ({outcome.seconds:.0f} s)"]
    lines += [f"  Broken: {breach}" for breach in outcome.breaches]
    print(*lines, *filter(None, [outcome.logs]), sep="\n", flush=True)


def sweep(args: argparse.Namespace, cases: list[Case], folder: Path) -> list[Outcome]:
    kinds = {kind for case in cases for kind in case.kinds}
    has_fleets = any(case.deployment is Deployment.FLEET for case in cases)
    supplies = Supplies(args.program.resolve(strict=True), args.keys, kinds, has_fleets, folder)
    for kind in kinds:
        warm_up(supplies, kind)
    outcomes = []
    with ThreadPoolExecutor(args.jobs) as pool:
        try:
            runs = [pool.submit(run_case, case, supplies, args.logs) for case in cases]
            for done in as_completed(runs):
                outcomes.append(done.result())
                report(outcomes[-1])
        finally:
            INTERRUPTED.set()
    return outcomes


def main() -> int:
    args, cases = parse_arguments()
    if args.list:
        print(*sorted(case.name for case in cases), sep="\n")
        return 0
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: INTERRUPTED.set())
    start = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="proofd-sweep-") as name:
        folder = Path(name).resolve()
        # PostgreSQL may run as another user.
        folder.chmod(0o755)
        try:
            outcomes = sweep(args, cases, folder)
        except Interrupted:
            print("interrupted")
            return 130
    failed = [outcome for outcome in outcomes if outcome.breaches]
    print(f"\n{len(failed)} of {len(cases)} cases failed, in {time.monotonic() - start:.0f} s")
    rules = Counter(rule for each in failed for rule in {breach.rule for breach in each.breaches})
    for rule, count in rules.most_common():
        print(f"{count:6} broke {rule.name}: {rule.value}")
    for name in sorted(outcome.case.name for outcome in failed):
        print(f"FAIL {name}")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
