"""The benchmark's arithmetic and verdicts, on made-up figures."""

import contextlib
import io
import itertools
import os
import shutil
import tempfile
import unittest
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any
from unittest import mock

from weftbench import basket_page, callgrind, counts, counts_page, loops, page, stacks, times_page
from weftbench import lanes, shm_page, shm_times
from weftbench.process import Failure, output_of
from weftbench.schedule import Schedule
from weftbench.times import LARGE
from weftbench.times_page import NETPIPE_ROWS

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


def made_up_counts(plan: str, weft: dict[str, float] | None = None) -> counts.Counts:
    """What the plan measures. Own code is as below, and the device takes 100 more under weft."""
    own = {"weft": 300, "UCX 1.22": 500, "rxm 1.17": 1000, "rxm 2.6": 900}
    costs = []
    for stack, loop in counts.PLANS[plan].rows:
        cost = loops.Cost(own.get(stack.name, 600), 0, 0, 0, 0, 0, 0, 0)
        if stack.name == stacks.WEFT.name:
            changed: dict[str, float] = {"empty-read": 50, **(weft or {})}
            cost = replace(cost, own=changed.get(loop.name, cost.own), device=100)
        costs.append(((stack.name, loop.name, loop.depth, loop.peers), asdict(cost)))
    pinned = [(("weft", peers), 1 << 20) for peers in counts.PINNED_PEERS]
    return counts.Counts({"device": "softnic", "costs": costs, "pinned": pinned})


def missed(targets: Any) -> dict[str, str]:
    """The figure reached, by the goal that it misses."""
    return {row[1]: row[2] for row in map(page.Target.cells, targets) if row[3] != "met"}


def made_up_times(weft_us: dict[int, float]) -> times_page.Times:
    """Raw verbs take 1 microsecond and rxm 1.9 at every size, each to within 1%."""
    samples = []
    for experiment in ("small", "large", "sweep", "netpipe"):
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

    def test_a_target_without_its_figures_is_not_measured(self) -> None:
        nothing = counts.Counts({"device": "softnic", "costs": [], "pinned": []})
        for targets in (counts_page.softnic_targets, counts_page.verbs_targets):
            self.assertEqual(set(verdicts_of(targets(nothing))), {"not measured"})

    def test_each_target_on_softnic_is_met_at_its_limit_and_missed_past_it(self) -> None:
        for loop, limit, goal in (
            ("read", 499, "below UCX"),
            ("plain", 300, "at most 300"),
            ("empty-read", 50, "at most 50"),
            ("mpich", 450, "at most 450"),
            ("open-mpi", 375, "1.25 times `plain`"),
            ("peers", 345, "1.15 times `plain`"),
            ("two-threads", 315, "1.05 times `thread-safe`"),
            ("send-8241", 390, "1.3 times the size below"),
            ("inject-17", 390, "1.3 times the size below"),
        ):
            for own, expected in ((limit, []), (limit + 1, [goal])):
                with self.subTest(loop, own=own):
                    targets = counts_page.softnic_targets(made_up_counts("softnic", {loop: own}))
                    self.assertEqual(list(missed(targets)), expected)

    def test_on_verbs_all_code_is_judged_against_the_better_rxm(self) -> None:
        found = missed(counts_page.verbs_targets(made_up_counts("verbs", {"write": 800})))
        self.assertEqual(found["below the better rxm"], "1.00 times at worst; missed by `write`")
        found = missed(counts_page.verbs_targets(made_up_counts("verbs", {"write": 799})))
        self.assertEqual(list(found), ["aim: below UCX"])

    def test_an_MPI_loop_is_judged_by_own_code_and_shows_all_code_too(self) -> None:
        targets = counts_page.softnic_targets(made_up_counts("softnic", {"open-mpi": 420}))
        self.assertEqual(list(missed(targets).values()), ["1.40 times (all code: 1.30)"])


class Basket(unittest.TestCase):
    def test_a_row_that_weft_loses_names_the_winners(self) -> None:
        table = basket_page.on_softnic(made_up_counts("softnic", {"read": 950}))
        row = "| `read` | 950 | 500 | 1,000 | 900 | 1.90 | **loses to UCX 1.22, rxm 2.6** |"
        self.assertEqual([line for line in table.splitlines() if "**" in line], [row])

    def test_a_steep_step_is_marked(self) -> None:
        table = basket_page.steps(made_up_counts("softnic", {"send-209": 600}))
        row = "| `send-208` | `send-209` | 300 | 600 | **2.00** |"
        self.assertEqual([line for line in table.splitlines() if "**" in line], [row])

    def test_the_check_names_only_rows_over_5_percent_above_the_written_table(self) -> None:
        table = basket_page.on_softnic(made_up_counts("softnic", {"write": 2000}))
        recorded = basket_page.recorded_counts(f"<!-- basket -->\n{table}\n<!-- end -->")
        now = made_up_counts("check", {"plain": 315, "read": 10, "write": 2101, "mpich": 316})
        complaints = basket_page.check(now, recorded)[1]
        self.assertEqual([line.split()[0] for line in complaints], ["write", "mpich"])

    def test_the_check_fails_on_a_row_that_is_not_recorded_or_not_measured(self) -> None:
        now = made_up_counts("check")
        del now.costs["weft", "peers", 1, 1]
        complaints = basket_page.check(now, dict.fromkeys(counts.RECORDED, 300))[1]
        self.assertEqual(complaints, ["peers was not measured"])
        text = f"<!-- basket -->\n{basket_page.on_softnic(now)}\n<!-- end -->"
        self.assertRaisesRegex(Failure, "no count for peers$", basket_page.recorded_counts, text)


class Times(unittest.TestCase):
    def test_latency_and_rate_are_judged_against_the_faster_rxm(self) -> None:
        for weft_us, expected in ((1.1, "met met"), (1.25, "met missed"), (1.4, "missed missed")):
            found = verdicts_of(times_page.targets(made_up_times({8: weft_us})))
            self.assertEqual(found[:3], [*expected.split(), "not measured"])

    def test_a_result_within_its_spread_of_the_target_is_a_tie(self) -> None:
        for weft_us, row in ((1.302, 0), (1 / 0.851, 1)):
            found = verdicts_of(times_page.targets(made_up_times({8: weft_us})))
            self.assertEqual(found[row], "tie")

    def test_bandwidth_is_judged_at_its_worst_size_from_256_KiB(self) -> None:
        for weft_us, expected in (
            (1, ["met", "met"]),
            (1 / 0.949, ["met", "tie"]),
            (1.89, ["tie", "missed"]),
            (1.91, ["tie", "missed"]),
            (1.93, ["missed", "missed"]),
        ):
            times = made_up_times({**dict.fromkeys(LARGE, 1), 128 << 10: 9, 256 << 10: weft_us})
            self.assertEqual(verdicts_of(times_page.targets(times))[2:4], expected)

    def test_a_table_marks_the_figures_that_tie_with_weft(self) -> None:
        samples = [
            (experiment, stack, quantity, size, value + noise)
            for experiment, sizes in (("small", [8]), ("large", LARGE), ("netpipe", NETPIPE_ROWS))
            for stack, value in (("weft", 100), ("rxm 1.17", 101), ("rxm 2.6", 103))
            for quantity in ("median_us", "p99_us", "above_raw_us", "per_second", "of_raw_rate")
            for size, noise in itertools.product(sizes, (-2, 0, 2))
        ]
        figures = {"device": "", "machine": "", "repeats": 3, "busy": 0, "samples": samples}
        with mock.patch("weftbench.plots.draw"):
            blocks = times_page.blocks(figures, Path("plots"))
        ties = {"small messages": 5, "large messages": len(LARGE), "netpipe": len(NETPIPE_ROWS)}
        self.assertEqual({name: blocks[name].count(", tie") for name in ties}, ties)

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


class SharedMemory(unittest.TestCase):
    @staticmethod
    def verdict(figure: int, *repeats: tuple[float, float, float]) -> list[str]:
        names = [stack.name for stack in shm_times.CONTESTS[shm_times.OPEN_MPI]]
        values = [dict(zip(names, repeat)) for repeat in repeats]
        sample = (shm_times.OPEN_MPI, shm_times.FIGURES[figure].name, values)
        rows = [row[2:] for row in shm_page.verdict_rows(shm_page.Repeats([sample]))]
        return [cell.strip("*") for cell in rows[figure]]

    def test_the_best_rival_has_the_lowest_latency_or_the_highest_rate(self) -> None:
        self.assertEqual(self.verdict(0, (2, 3, 2.2)), ["UCX 1.22", "1.10 ±0.00", "met", "missed"])
        self.assertEqual(self.verdict(1, (2, 1, 4))[:3], ["UCX 1.22", "0.50 ±0.00", "missed"])

    def test_drift_that_all_stacks_share_leaves_the_lead_alone(self) -> None:
        repeats = [(1.3 * drift, drift, drift) for drift in (1, 2, 4)]
        self.assertEqual(self.verdict(1, *repeats)[1:], ["1.30 ±0.00", "met", "met"])

    def test_a_lead_within_its_spread_is_a_tie(self) -> None:
        self.assertEqual(self.verdict(1, (0.9, 1, 1), (1.01, 1, 1), (1.1, 1, 1))[2], "tie")

    def test_a_run_fails_unless_every_message_took_the_lane_that_was_asked_for(self) -> None:
        def check(setting: str, sent: int, shared: int) -> None:
            log = f"statistics: sent={sent} replays=0 shm_sent={shared}/64 shm_one_sided=0/0\n"
            lanes.check(log, {"FI_WEFT_SHM": setting})

        check("1", 8, 8)
        check("0", 8, 0)
        for wrong in (("1", 8, 7), ("0", 8, 1), ("1", 0, 0), ("0", 0, 0)):
            self.assertRaises(Failure, check, *wrong)

    def test_the_target_for_an_inject_in_shared_memory_is_missed_past_its_limit(self) -> None:
        for own, expected in ((250, {}), (251, {"at most 250": "251"})):
            targets = counts_page.shm_targets(made_up_counts("shm", {"plain": own}))
            self.assertEqual(missed(targets), expected)


class Page(unittest.TestCase):
    def test_only_the_named_block_is_rewritten(self) -> None:
        text = "a\n<!-- x -->\nold\n<!-- end -->\nb\n<!-- y -->\nkept\n<!-- end -->\n"
        self.assertEqual(page.with_blocks(text, {"x": r"\1"}), text.replace("old", "\n\\1\n"))
        self.assertRaises(Failure, page.with_blocks, text, {"z": ""})

    def test_the_page_has_a_place_for_every_block(self) -> None:
        nothing = {"device": "softnic", "costs": [], "pinned": []}
        blocks = counts_page.blocks("softnic", nothing) | counts_page.blocks("verbs", nothing)
        setting = {"device": "", "machine": "", "repeats": 1, "busy": 1, "samples": []}
        with tempfile.TemporaryDirectory() as folder:
            blocks |= times_page.blocks(setting, Path(folder))
        blocks |= counts_page.blocks("shm", nothing) | shm_page.blocks({**setting, "probe_us": 1})
        text = (Path(__file__).parents[2] / "docs/performance.md").read_text()
        self.assertIn("Unreliable", page.with_blocks(text, blocks))
        self.assertEqual(list(basket_page.recorded_counts(text)), list(counts.RECORDED))

    def test_a_command_that_fails_or_hangs_is_a_failure_with_its_reason(self) -> None:
        failing = ("sh", "-c", "echo why >&2; exit 3")
        self.assertRaisesRegex(Failure, "status 3:\nwhy", output_of, failing)
        self.assertRaisesRegex(Failure, "more than", output_of, ("sleep", 60), timeout=0.01)
