"""Usage: tap.py MODULE. Runs a module's unittest cases, and reports them as test/tap.sh does."""

import os
import sys
import unittest
from collections.abc import Iterator


def cases_of(suite: unittest.TestSuite) -> Iterator[unittest.TestCase]:
    for member in suite:
        if isinstance(member, unittest.TestSuite):
            yield from cases_of(member)
        else:
            yield member


def run(case: unittest.TestCase) -> bool:
    result = unittest.TestResult()
    case.run(result)
    for subtest, trace in result.failures + result.errors:
        print("\n".join(f"# {line}" for line in (str(subtest), *trace.splitlines())))
    behaviour = case.id().rpartition(".test_")[2].replace("_", " ")
    skipped = f" # SKIP {result.skipped[0][1]}" if result.skipped else ""
    print(f"{'ok' if result.wasSuccessful() else 'not ok'} - {behaviour}{skipped}", flush=True)
    return result.wasSuccessful()


if __name__ == "__main__":
    sys.dont_write_bytecode = True  # The source tree may be read-only, and must stay clean.
    sys.path.append(os.path.join(os.environ["WEFT_SOURCE"], "util/perf"))
    suite = unittest.defaultTestLoader.loadTestsFromName(sys.argv[1])
    sys.exit(not all([run(case) for case in cases_of(suite)]))
