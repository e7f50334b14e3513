"""What a small message may cost on softnic. These are counts, so load doesn't change them."""

import functools
import os
import platform
import re
import shutil
import unittest
from pathlib import Path

from weftbench import loops
from weftbench.counts import DEEP, MANY_PEERS

BUILD = Path.cwd()

# Instructions of weft's own code for one message, both sides together.
BUDGETS = {
    "plain": 400,
    "open-mpi": 410,
    "mpich": 660,
    "unmatched-by-tag": 800,
    "direct": 229,
    "empty-read": 50,
}

# No kind of operation may cost more than it did in the first release, apart from flow control.
FLOW_CONTROL = 15
BASKET_BUDGETS = {
    "plain": 364 + FLOW_CONTROL,
    "thread-safe": 464,
    "unmatched-by-tag": 769 + FLOW_CONTROL,
    "send-8": 690,
    "send-256": 1675,
    "send-4096": 1675,
    "send-65536": 8991,  # This loop is slow, so about 40 of these are for the provider's timers.
    "write": 1401,
    "read": 1424,
    "fetch-add": 4182,
    "peers": 352 + FLOW_CONTROL,
}

# A timer that fires during a loop takes a few locks and system calls, but far fewer than this for
# each message.
RARELY = 0.25


@functools.cache
def cost(name: str, **more: int) -> loops.Cost:
    return loops.run(BUILD, loops.Loop(name, "weft", **more))[0]


def make_variable(name: str) -> str:
    found = re.search(rf"^{name} =(.*)", (BUILD / "Makefile").read_text(), re.MULTILINE)
    return found[1] if found else ""


def is_release_build() -> bool:
    levels = re.findall(r"-O(\S*)", make_variable("CXXFLAGS"))
    return levels[-1:] in (["2"], ["3"]) and platform.machine() == "x86_64"


@unittest.skipUnless(shutil.which("valgrind"), "needs valgrind")
@unittest.skipUnless(os.environ.get("WEFT_DEVICE") == "softnic", "the budgets are for softnic")
@unittest.skipIf(make_variable("SANITIZER_FLAGS").strip(), "valgrind can't run a sanitized build")
@unittest.skipIf("clang" in make_variable("CXX"), "Debian 12's valgrind can't read Clang's DWARF 5")
class Counted(unittest.TestCase):
    pass


class SteadyState(Counted):
    def test_small_messages_allocate_nothing_and_make_no_system_call(self) -> None:
        for name in BUDGETS:
            with self.subTest(name):
                self.assertEqual((cost(name).allocations, cost(name).system_calls), (0, 0))

    def test_small_messages_take_no_lock(self) -> None:
        self.assertEqual({name: cost(name).locked for name in BUDGETS}, dict.fromkeys(BUDGETS, 0))

    def test_no_kind_of_operation_allocates(self) -> None:
        for name in loops.BASKET:
            with self.subTest(name):
                self.assertEqual(cost(name).allocations, 0)

    def test_buffered_sends_RMA_and_sends_to_many_peers_take_no_lock(self) -> None:
        for name in ("send-8", "send-256", "send-4096", "write", "read", "peers"):
            with self.subTest(name):
                self.assertLess(cost(name).locked, RARELY)

    def test_short_sends_and_atomics_make_no_system_call(self) -> None:
        for name in ("thread-safe", "send-8", "send-256", "send-4096", "fetch-add", "peers"):
            with self.subTest(name):
                self.assertLess(cost(name).system_calls, RARELY)

    def test_the_count_does_see_what_connecting_allocates_and_calls(self) -> None:
        cold = cost("plain", warm_up=0, messages=1)
        self.assertGreater(min(cold.allocations, cold.system_calls, cold.locked), 0, cold)


@unittest.skipUnless(is_release_build(), "the budgets are for -O2 on x86-64")
class Instructions(Counted):
    def test_each_loop_keeps_to_its_budget(self) -> None:
        for name, budget in BUDGETS.items():
            with self.subTest(name):
                self.assertTrue(0 < cost(name).own <= budget, f"{cost(name)}, budget {budget}")

    def test_no_kind_of_operation_costs_more_than_in_the_first_release(self) -> None:
        for name in loops.BASKET:
            with self.subTest(name):
                budget = BASKET_BUDGETS[name]
                self.assertTrue(0 < cost(name).own <= budget, f"{cost(name)}, budget {budget}")

    def test_each_MPI_loop_stays_close_to_the_plain_one(self) -> None:
        for name, factor in (("open-mpi", 1.25), ("mpich", 1.75)):
            with self.subTest(name):
                self.assertLessEqual(cost(name).own, factor * cost("plain").own)

    def test_an_empty_read_costs_the_same_with_a_thousand_peers(self) -> None:
        self.assertLessEqual(cost("empty-read", peers=MANY_PEERS).own, BUDGETS["empty-read"])

    def test_matching_among_ten_thousand_costs_about_the_same_as_among_one(self) -> None:
        for name in loops.MATCHING_LOOPS:
            with self.subTest(name):
                deep, shallow = cost(name, depth=DEEP), cost(name)
                self.assertLessEqual(deep.own + deep.libc, 1.5 * (shallow.own + shallow.libc))


@unittest.skipIf(make_variable("SANITIZER_FLAGS").strip(), "a sanitizer hides the registrations")
class Memory(unittest.TestCase):
    def test_an_endpoint_pins_at_most_4_MiB_while_its_peers_are_quiet(self) -> None:
        for peers in (1, 64):
            with self.subTest(peers=peers):
                self.assertIn(loops.pinned_bytes(BUILD, "weft", peers), range(1, (4 << 20) + 1))
