"""What an operation in shared memory may cost. These are counts, so load doesn't change them."""

import functools
import unittest

import budgets
from budgets import BUILD, RARELY
from weftbench import loops
from weftbench.counts import LOCAL_PEERS
from weftbench.process import Failure, output_of

# Instructions of weft's own code for one operation, both sides together.
BUDGETS = {
    "plain": 329,
    "thread-safe": 419,
    "unmatched-by-tag": 592,
    "send-8": 441,
    "send-256": 774,
    "send-4096": 774,
    "send-65536": 3460,
    "fetch-add": 2240,
    "open-mpi": 332,
    "mpich": 537,
}

# An empty read in shared memory, by the number of peers that have been busy.
EMPTY_BUDGETS = {1: 70, LOCAL_PEERS: 95}


@functools.cache
def cost(name: str, peers: int = 1) -> loops.Cost:
    return loops.run(BUILD, loops.Loop(name, peers=peers, shares_memory=True))[0]


class SteadyState(budgets.Counted):
    def test_no_operation_in_shared_memory_allocates(self) -> None:
        for name in BUDGETS:
            with self.subTest(name):
                self.assertEqual(cost(name).allocations, 0)

    def test_short_sends_and_atomics_in_shared_memory_make_no_system_call(self) -> None:
        for name in BUDGETS.keys() - {"send-65536"}:
            with self.subTest(name):
                self.assertLess(cost(name).system_calls, RARELY)

    def test_short_sends_in_shared_memory_take_no_lock(self) -> None:
        for name in BUDGETS.keys() - {"send-65536", "thread-safe", "fetch-add"}:
            with self.subTest(name):
                self.assertLess(cost(name).locked, RARELY)

    def test_an_empty_read_with_local_peers_allocates_calls_and_locks_nothing(self) -> None:
        empty = cost("empty-after-traffic", LOCAL_PEERS)
        self.assertEqual(empty.allocations, 0)
        self.assertLess(max(empty.system_calls, empty.locked), RARELY, empty)

    def test_a_loop_fails_if_it_cannot_have_the_shared_memory_that_it_is_to_count(self) -> None:
        command = ("test/tools/without-call", "sendmsg", "test/perf/path-length")
        self.assertRaisesRegex(Failure, "shares no", output_of, command, {"FI_WEFT_SHM": "1"})


@unittest.skipUnless(budgets.is_release_build(), "the budgets are for -O2 on x86-64")
class Instructions(budgets.Counted):
    def test_each_operation_in_shared_memory_keeps_to_its_budget(self) -> None:
        for name, budget in BUDGETS.items():
            with self.subTest(name):
                found = cost(name)
                self.assertTrue(0 < found.own <= budget, f"{found}, budget {budget}")

    def test_an_empty_read_keeps_to_its_budget_after_every_local_peer_was_busy(self) -> None:
        for peers, budget in EMPTY_BUDGETS.items():
            with self.subTest(peers=peers):
                self.assertLessEqual(cost("empty-after-traffic", peers).own, budget)
