"""Checks the TE backend and the ROCm fallback against the real Python of Transformer Engine's releases, on CPU.

Each release is a 1 MB wheel, which pip fetches into the user's cache folder on first use.
"""

import argparse
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from tests.vendors.forks import run_checks
from tests.vendors.wheels import RELEASES_BY_LAYOUT


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    which = parser.add_mutually_exclusive_group()
    which.add_argument("versions", nargs="*", default=[], help="such as 2.14.1; by default, every minor release")
    which.add_argument("--distinct", action="store_true", help="one release of each layout of the private call")
    arguments = parser.parse_args()
    known = [version for layout in RELEASES_BY_LAYOUT for version in (layout[:1] if arguments.distinct else layout)]

    failed = []
    for version in arguments.versions or known:
        start = time.monotonic()
        results = run_checks(version, ["release_checks", "rocm_checks"])
        failures = {check: failure for check, failure in results.items() if failure}
        passed = f"{len(results) - len(failures)} of {len(results)} checks passed"
        print(f"TE {version:<8}{passed} in {time.monotonic() - start:.0f} s", flush=True)
        for check, failure in failures.items():
            print(f"--- {check}\n{failure}", flush=True)
        if failures:
            failed.append(version)
    print(f"Failed: {', '.join(failed)}" if failed else "All passed.")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
