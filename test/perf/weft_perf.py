"""weft-perf: its arguments, its outputs, and what it does when things go wrong."""

import csv
import itertools
import json
import os
import socket
import struct
import subprocess
import unittest
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

from weftbench import lanes

PROGRAM = "util/perf/weft-perf"
OPERATIONS = ("message", "tagged", "write", "read", "atomic")
BRIEFLY = ("--iterations=8", "--window=4")
LOOPBACK = "127.0.0.1"
RXM = "verbs;ofi_rxm"


def run(*arguments: str, **environment: str) -> "subprocess.CompletedProcess[str]":
    return subprocess.run(
        [PROGRAM, *arguments],
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
        timeout=120,
    )


@contextmanager
def started(*arguments: str) -> Iterator["subprocess.Popen[str]"]:
    pipe = subprocess.PIPE
    with subprocess.Popen([PROGRAM, *arguments], stdout=pipe, stderr=pipe, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def listener() -> Iterator[tuple["subprocess.Popen[str]", int]]:
    with started(f"--listen={LOOPBACK}", "--port=0") as process:
        assert process.stderr
        yield process, int(process.stderr.readline().split()[-1])


def frame(payload: bytes) -> bytes:
    return b"D" + struct.pack(">H", len(payload)) + payload


class Case(unittest.TestCase):
    def rows(self, *arguments: str) -> Any:
        result = run("--format=json", *arguments)
        self.assertEqual(result.returncode, 0, result.stderr)
        return json.loads(result.stdout)

    def assert_fails(self, process: "subprocess.Popen[str]", reason: str) -> None:
        self.assertIn(reason, process.communicate(timeout=60)[1])
        self.assertEqual(process.returncode, 1)


class Arguments(Case):
    def test_a_mistake_is_named_and_ends_with_status_2(self) -> None:
        mistakes = {
            "--sizes=8x": "8x",
            "--sizes=-1": "-1",
            "--sizes=2G": "2G",
            "--sizes=99999999999999999999": "--sizes",
            "--sizes=8..": "--sizes",
            "--sizes=64..8": "backward",
            "--operation=jump": "message|tagged|write|read|atomic",
            "--operation=1": "--operation",
            "--format=xml": "table|csv|json",
            "--window=0": "--window",
            "--window=129": "--window",
            "--time=nan": "--time",
            "--iterations=0": "--iterations",
            "--iterations=5 --time=1": "excludes",
            "--port=65536": "--port",
            "--cpus=0": "two CPUs",
            "--listen=localhost --connect=localhost": "excludes",
            "--listen=localhost --sizes=8": "the side that connects",
            "stray": "stray",
        }
        for arguments, named in mistakes.items():
            with self.subTest(arguments):
                result = run(*arguments.split())
                self.assertEqual((result.returncode, result.stdout), (2, ""))
                self.assertIn(named, result.stderr)

    def test_sizes_and_names_are_read_as_people_write_them(self) -> None:
        rows = self.rows("-p", "raw", "-o", "Read", "-s", "0..2, 1k,2KiB,0100..300,1m", *BRIEFLY)
        sizes = [row["bytes"] for row in rows]
        self.assertEqual(sizes, [0, 1, 2, 1024, 2048, 100, 128, 256, 300, 1 << 20])

    def test_the_manual_has_every_option(self) -> None:
        with open(os.path.join(os.environ["WEFT_SOURCE"], "man/weft-perf.1")) as page:
            manual = page.read().replace("Fl -", "--")
        words = run("--help").stdout.replace(",", " ").replace("{", " ").split()
        options = [word for word in words if word.startswith("--")]
        self.assertIn("--sizes", options)
        self.assertEqual([option for option in options if option not in manual], [])


class Output(Case):
    RAW = ("--provider=raw", "--sizes=8,4k", *BRIEFLY)

    def test_the_figures_agree_with_each_other(self) -> None:
        for row in self.rows(*self.RAW):
            self.assertTrue(0 < row["median_us"] <= row["p99_us"], row)
            megabytes = row["per_second"] * row["bytes"] / 1e6
            self.assertAlmostEqual(row["megabytes_per_second"], megabytes, delta=0.01)

    def test_what_is_not_measured_is_left_empty(self) -> None:
        self.assertIsNone(self.rows(*self.RAW, "--measure=latency")[0]["per_second"])
        self.assertIsNone(self.rows(*self.RAW, "--measure=throughput")[0]["median_us"])

    def test_csv_has_the_columns_of_json(self) -> None:
        rows = list(csv.DictReader(run(*self.RAW, "--format=csv").stdout.splitlines()))
        self.assertEqual([row["bytes"] for row in rows], ["8", "4096"])
        self.assertEqual(list(rows[0]), list(self.rows(*self.RAW)[0]))

    def test_the_table_is_aligned(self) -> None:
        lines = run(*self.RAW).stdout.splitlines()
        self.assertEqual(lines[2].split()[:5], ["raw", "msg", "tagged", "registered", "4096"])
        self.assertEqual(len({len(line) for line in lines}), 1)

    def test_progress_goes_to_standard_error_and_only_when_wanted(self) -> None:
        self.assertEqual(run(*self.RAW).stderr, "")
        result = run(*self.RAW, "--progress", "--format=json")
        self.assertIn("[2/2] raw, tagged, 4096 bytes", result.stderr)
        self.assertEqual(len(json.loads(result.stdout)), 2)


class Traffic(Case):
    def assert_carries(self, provider: str, operations: tuple[str, ...], *more: str) -> None:
        options = ("-p", provider, "-o", ",".join(operations), "-s", "0,8,1001,300k", "--check")
        rows = self.rows(*options, *BRIEFLY, *more)
        expected = itertools.product([provider], operations, (0, 8, 1001, 300 << 10))
        self.assertEqual(
            [(row["provider"], row["operation"], row["bytes"]) for row in rows if is_sure(row)],
            [point for point in expected if point[1] != "atomic" or point[2] == 8],
        )

    def test_raw_verbs_carry_every_operation(self) -> None:
        self.assert_carries("raw", OPERATIONS)

    def test_weft_carries_every_operation_on_RDM_endpoints(self) -> None:
        self.assert_carries("weft", OPERATIONS)

    def test_weft_carries_messages_and_RMA_on_plain_MSG_endpoints(self) -> None:
        self.assert_carries("weft", ("message", "write", "read"), "-e", "msg", "--registered")

    def test_another_provider_runs_although_weft_is_selected(self) -> None:
        self.assert_carries("verbs", ("message",), "--endpoint=msg")

    def test_rxm_runs_untuned_on_a_device_with_small_completion_queues(self) -> None:
        with mock.patch.dict(os.environ, WEFT_SOFTNIC_MAX_CQE="32767"):  # As Soft-RoCE.
            self.assert_carries(RXM, ("tagged",))

    def test_the_largest_window_fits_every_provider(self) -> None:
        options = ("-o", "message", "-s", "8", "-m", "throughput", "-w", "128", "-n", "512")
        for endpoint, providers in (("msg", "raw,weft,verbs"), ("rdm", f"weft,{RXM}")):
            rows = self.rows("-e", endpoint, "-p", providers, "--registered", *options)
            self.assertEqual([row["provider"] for row in rows], providers.split(","))

    def test_a_timed_run_ends(self) -> None:
        self.assertEqual(len(self.rows("--provider=raw", "--sizes=8", "--time=0.01")), 1)

    def test_a_listener_serves_the_plan_of_the_side_that_connects(self) -> None:
        with listener() as (server, port):
            peer = (f"--connect={LOOPBACK}", f"--port={port}")
            self.assertEqual(len(self.rows(*peer, "-p", "raw", "-s", "8,64k", "-c", *BRIEFLY)), 2)
            self.assertEqual(server.wait(timeout=60), 0)

    def test_an_address_may_have_brackets_and_end_in_a_port(self) -> None:
        for form in ("{}:{}", "[{}]:{}"):
            with self.subTest(form), listener() as (server, port):
                peer = f"--connect={form.format(LOOPBACK, port)}"
                self.assertEqual(len(self.rows(peer, "-p", "raw", "-s", "8", *BRIEFLY)), 1)
                self.assertEqual(server.wait(timeout=60), 0)
        self.assertIn("from 0 to 65535", run(f"--connect={LOOPBACK}:65536").stderr)

    def test_an_address_that_cannot_be_read_is_refused_with_its_own_cause(self) -> None:
        result = run(f"--connect=[{LOOPBACK}")
        self.assertEqual(result.returncode, 1)
        self.assertIn("the bracket isn't closed", result.stderr)


def is_sure(row: Any) -> bool:
    """How many words one atomic may carry is up to the provider."""
    return bool(row["operation"] != "atomic" or row["bytes"] == 8)


class Failures(Case):
    def test_wrong_data_fails_the_check(self) -> None:
        preload = f"{os.getcwd()}/test/perf/.libs/miswire.so:{os.environ.get('LD_PRELOAD', '')}"
        for operation, measure in itertools.product(OPERATIONS[1:], ("latency", "throughput")):
            with self.subTest(operation=operation, measure=measure):
                options = ("-p", "raw", "-o", operation, "-m", measure, "-s", "8", *BRIEFLY)
                result = run(*options, "--check", "--format=json", LD_PRELOAD=preload)
                self.assertIn("wrong data", result.stderr)
                self.assertEqual((result.returncode, json.loads(result.stdout)), (1, []))

    def test_a_missing_provider_is_named_and_the_others_still_run(self) -> None:
        result = run("--provider=nonesuch,raw", "--sizes=8", "--format=json", *BRIEFLY)
        self.assertIn("nonesuch, tagged: no such rdm endpoint", result.stderr)
        self.assertEqual([row["provider"] for row in json.loads(result.stdout)], ["raw"])
        self.assertEqual(result.returncode, 1)

    def test_a_provider_that_keeps_its_locks_is_not_measured(self) -> None:
        result = run("-p", RXM, "-s", "8", *BRIEFLY, FI_OFI_RXM_DATA_AUTO_PROGRESS="1")
        self.assertIn("doesn't grant FI_THREAD_DOMAIN", result.stderr)
        self.assertEqual(result.returncode, 1)

    def test_a_size_that_an_operation_cannot_take_is_reported(self) -> None:
        result = run("--provider=raw", "--operation=atomic", "--sizes=3")
        self.assertIn("multiples of 8 up to 8 bytes", result.stderr)
        self.assertEqual(result.returncode, 1)

    def test_a_peer_that_dies_ends_the_run(self) -> None:
        endless = ("-p", "raw", "-s", "8", "-m", "throughput", "-n", "100000000", "--progress")
        with listener() as (server, port):
            with started(f"--connect={LOOPBACK}", f"--port={port}", *endless) as client:
                assert client.stderr
                self.assertEqual(client.stderr.read(5), "[1/1]")
                server.kill()
                self.assert_fails(client, "weft-perf: ")

    def test_a_peer_that_falls_silent_times_out(self) -> None:
        with socket.create_server((LOOPBACK, 0)) as mute:
            port = mute.getsockname()[1]
            with started(f"--connect={LOOPBACK}", f"--port={port}", "--timeout=0.2") as client:
                self.assert_fails(client, "waiting for the peer timed out")

    def test_a_peer_that_never_gets_ready_times_out(self) -> None:
        options = ("-p", "verbs", "-e", "msg", "-o", "message", "-s", "8", "-m", "throughput")
        result = run(*options, "--timeout=2", FI_VERBS_RX_SIZE="16")  # Too few for a window.
        self.assertIn("waiting for the peer timed out", result.stderr)
        self.assertEqual(result.returncode, 1)

    def test_a_refused_connection_names_the_place(self) -> None:
        with socket.socket() as deaf:
            deaf.bind((LOOPBACK, 0))
            port = deaf.getsockname()[1]
            with started(f"--connect={LOOPBACK}", f"--port={port}") as client:
                self.assert_fails(client, f"can't connect to {LOOPBACK} port {port}")

    def test_a_listener_refuses_a_stranger_and_an_impossible_plan(self) -> None:
        huge_plan = frame(b"raw") + frame(struct.pack(">5Q", 0, 0, 0, 0, 1 << 40))
        for words, reason in (
            (b"hello\n", "not weft-perf"),
            (frame(b"weft-perf 0"), "another version"),
            (frame(b"weft-perf 1") + huge_plan, "doesn't exist"),
        ):
            with self.subTest(reason), listener() as (server, port):
                with socket.create_connection((LOOPBACK, port)) as stranger:
                    stranger.sendall(words)
                    self.assert_fails(server, reason)


class SharedMemory(Case):
    def test_a_local_pair_takes_the_lane_that_the_setting_selects(self) -> None:
        for setting in "01":
            settings = {"FI_WEFT_SHM": setting, **lanes.STATISTICS}
            result = run("--provider=weft", "--sizes=8,64k,1M", "--check", *BRIEFLY, **settings)
            self.assertEqual(result.returncode, 0, result.stderr)
            lanes.check(result.stderr, settings)

    def test_the_shm_provider_runs_although_a_device_has_been_named(self) -> None:
        rows = self.rows("--provider=shm", "--sizes=8", f"--address={LOOPBACK}", *BRIEFLY)
        self.assertEqual([row["provider"] for row in rows], ["shm"])
