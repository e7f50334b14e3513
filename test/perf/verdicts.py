"""The benchmark's arithmetic and verdicts, on made-up figures."""

import contextlib
import io
import itertools
import os
import shutil
import tempfile
import unittest
from dataclasses import asdict
from pathlib import Path
from typing import Any
from unittest import mock

from weftbench import callgrind, counts_page, loops, page, stacks, times_page
from weftbench.process import Failure, output_of
from weftbench.schedule import Schedule

PROFILE = """\
events: Ir sysCount sysTime Ge
ob=/lib/libweft-fi.so
fl=a.cpp
fn=send
10 100 0 0 2
fi=b.hpp
20 40
cob=/lib/libc.so.6
cfn=malloc
calls=4 0
20 60 2

ob=/lib/libc.so.6
fl=???
fn=malloc
0 60 2

ob=/lib/librxe.so
fn=post
0 30 0 0 8
"""


def verdicts_of(targets: Any) -> list[str]:
    return [target.cells()[-1].strip("*") for target in targets]


def made_up_times(weft_us: dict[int, float]) -> times_page.Times:
    """Raw verbs take 1 microsecond and rxm 1.9 at every size, each to within 1%."""
    samples = []
    for experiment in ("small", "sweep", "netpipe"):
        for size, weft in weft_us.items():
            for stack, us in (("raw verbs", 1), ("weft", weft), ("rxm 1.17", 1.9), ("rxm 2.6", 3)):
                for noisy in (us * 0.99, us, us * 1.01):
                    samples.append((experiment, stack, "median_us", size, noisy))
                    samples.append((experiment, stack, "per_second", size, 1e6 / noisy))
                    samples.append((experiment, stack, "above_raw_us", size, noisy - 1))
                    samples.append((experiment, stack, "of_raw_rate", size, 1 / noisy))
    return times_page.Times(samples)


class Counts(unittest.TestCase):
    def test_a_callee_is_counted_once_and_in_its_own_library(self) -> None:
        cost = loops.cost_of(callgrind.parse(PROFILE.splitlines()), messages=2, late_reads=1)
        self.assertEqual(cost, loops.Cost(70, 30, 15, 0, 1, 1, 2, 0.5))

    def test_an_empty_profile_is_refused(self) -> None:
        self.assertRaises(ValueError, callgrind.parse, [])

    def test_a_count_is_met_missed_or_not_measured(self) -> None:
        def costs(*rows: tuple[str, str, int]) -> counts_page.Counts:
            listed = [
                ((stack, loop, 1, 1), asdict(loops.Cost(own, 0, 0, 0, 0, 0, 0, 0)))
                for stack, loop, own in rows
            ]
            return counts_page.Counts({"device": "softnic", "costs": listed, "pinned": []})

        verbs = costs(("weft", "plain", 400), ("UCX 1.22", "plain", 400), ("weft", "open-mpi", 500))
        found = verdicts_of(counts_page.targets(costs(), verbs))
        self.assertEqual(found, ["met", "missed", "met", *["not measured"] * 5])

    def test_an_MPI_loop_is_judged_by_own_code_and_shows_all_code_too(self) -> None:
        costs = [
            (("weft", loop, 1, 1), asdict(loops.Cost(own, 0, device, 0, 0, 0, 0, 0)))
            for loop, own, device in (("plain", 100, 100), ("mpich", 150, 250))
        ]
        on = counts_page.Counts({"device": "softnic", "costs": costs, "pinned": []})
        rows = {target.measure: target.cells()[2:] for target in counts_page.targets(on, on)}
        row = rows["MPICH's calls, own code, on softnic"]
        self.assertEqual(row, ("1.50 times (all code: 2.00)", "met"))


class Times(unittest.TestCase):
    def test_latency_and_rate_are_judged_against_the_faster_rxm(self) -> None:
        for weft_us, expected in ((1.1, "met met"), (1.25, "met missed"), (1.4, "missed missed")):
            found = verdicts_of(times_page.targets(made_up_times({8: weft_us})))
            self.assertEqual(found[:3], [*expected.split(), "not measured"])

    def test_a_size_is_slower_only_beyond_the_spread(self) -> None:
        times = made_up_times({8: 1.91, 16: 1.93})
        for curve in times_page.CURVES:
            self.assertEqual(times_page.slower_sizes(times, curve), [16])

    def test_one_disturbed_repeat_does_not_widen_the_spread(self) -> None:
        self.assertEqual(times_page.Spread.of([1, 2, 3, 4, 100]), (2, 3, 4))

    def test_a_cliff_is_time_that_grows_faster_than_size(self) -> None:
        times = made_up_times({512: 1, 1024: 2, 1025: 3})
        self.assertEqual(times_page.cliffs(times, "latency"), [1025])


class Scheduling(unittest.TestCase):
    def test_only_turns_under_one_condition_are_kept(self) -> None:
        readings = iter([1, 1.1, 4, 4.2, 4, 1, 1, 0.9, 1])
        counter = itertools.count()
        schedule = Schedule({"a": counter.__next__, "b": counter.__next__}, readings.__next__)
        self.assertEqual(schedule.run(2, seconds=600).results, {"a": [0, 6], "b": [5, 7]})

    def test_a_turn_that_fails_is_reported_and_the_others_go_on(self) -> None:
        schedule = Schedule({"a": lambda: output_of(["false"]), "b": lambda: "ran"}, lambda: 1)
        self.assertEqual(schedule.run(2, seconds=600).results, {"b": ["ran", "ran"]})
        self.assertEqual(list(schedule.failures), ["a"])


class Stacks(unittest.TestCase):
    def test_without_micromamba_its_stacks_are_reported_as_not_measured(self) -> None:
        with tempfile.TemporaryDirectory() as folder:
            for tool in ("dirname", "realpath"):
                Path(folder, tool).symlink_to(str(shutil.which(tool)))
            with mock.patch.dict(os.environ, PATH=folder, WEFT_CACHE=folder):
                with contextlib.redirect_stderr(io.StringIO()) as said:
                    found = list(filter(stacks.is_available, stacks.RXM))
        self.assertEqual([stack.name for stack in found], ["rxm 1.17"])
        self.assertIn("rxm 2.6 is not measured: micromamba is needed", said.getvalue())


class Page(unittest.TestCase):
    def test_only_the_named_block_is_rewritten(self) -> None:
        text = "a\n<!-- x -->\nold\n<!-- end -->\nb\n<!-- y -->\nkept\n<!-- end -->\n"
        self.assertEqual(page.with_blocks(text, {"x": r"\1"}), text.replace("old", "\n\\1\n"))
        self.assertRaises(Failure, page.with_blocks, text, {"z": ""})

    def test_the_page_has_a_place_for_every_block(self) -> None:
        nothing = {"device": "softnic", "costs": [], "pinned": []}
        blocks = counts_page.blocks({"softnic": nothing, "verbs": nothing})
        setting = {"device": "", "machine": "", "repeats": 1, "busy": 1, "samples": []}
        with tempfile.TemporaryDirectory() as folder:
            blocks |= times_page.blocks(setting, Path(folder))
        text = (Path(__file__).parents[2] / "docs/performance.md").read_text()
        self.assertIn("Unreliable", page.with_blocks(text, blocks))

    def test_a_command_that_fails_or_hangs_is_a_failure_with_its_reason(self) -> None:
        failing = ("sh", "-c", "echo why >&2; exit 3")
        self.assertRaisesRegex(Failure, "status 3:\nwhy", output_of, failing)
        self.assertRaisesRegex(Failure, "more than", output_of, ("sleep", 60), timeout=0.01)
