"""The basket still costs what docs/performance.md records."""

import unittest

import budgets


@unittest.skipUnless(budgets.is_release_build(), "the recorded counts are for -O2 on x86-64")
class Recorded(budgets.Counted):
    def test_no_row_of_the_basket_is_more_than_5_percent_above_its_recorded_count(self) -> None:
        result = budgets.bench_check()
        self.assertEqual(result.returncode, 0, result.stdout + result.stderr)
