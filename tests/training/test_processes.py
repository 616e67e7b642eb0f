"""Training in two real processes, which communicate over the loopback interface only."""

import ipaddress
import os
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager

import numpy as np
import polars as pl
import psutil
import pytest

import dlfm_jax as dlfm

from small import LOG, get_block_lengths

pytestmark = pytest.mark.slow


@contextmanager
def start_process_pair(*arguments, secondary_arguments=()):
    """Run `dlfm train` with `arguments` in two processes, and kill both when the `with` block exits."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "dlfm_jax", "train", *arguments]
    command += [f"devices.coordinator=127.0.0.1:{port}", "devices.processes=2"]
    with ExitStack() as stack:
        processes = []
        for process_arguments in (["devices.process=0"], ["devices.process=1", *secondary_arguments]):
            process = subprocess.Popen(
                [*command, *process_arguments],
                env=os.environ | {"JAX_PLATFORMS": "cpu"},
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                text=True,
            )
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        yield processes


def wait_for_output(process, text):
    assert any(text in line for line in process.stderr)


def wait_for_exit(process):
    """Return the remaining stderr of `process` and its exit code."""
    _, stderr = process.communicate(timeout=120)
    return stderr, process.returncode


def list_socket_addresses(process):
    connections = psutil.Process(process.pid).net_connections()
    endpoints = [endpoint for connection in connections for endpoint in (connection.laddr, connection.raddr)]
    return {ipaddress.ip_address(endpoint.ip.removeprefix("::ffff:")) for endpoint in endpoints if endpoint}


def assert_runs_match(run_directory, expected):
    assert get_block_lengths(dlfm.load_model(run_directory)) == get_block_lengths(expected.model)
    np.testing.assert_allclose(pl.read_csv(run_directory / "progressive.csv")["pctr"], expected.progressive, atol=1e-3)
    np.testing.assert_allclose(dlfm.predict(run_directory, LOG), dlfm.predict(expected.model, LOG), atol=1e-3)


def test_sharded_run_resumes_after_sigterm_and_sigkill(tmp_path):
    pl.concat([LOG] * 8).write_csv(tmp_path / "log.csv")
    settings = [f"data.train={tmp_path / 'log.csv'}", "train.keep_predictions=true", "search.strategy=none"]
    settings += ["train.batch_size=240", "optimizer.learning_rate=0.16"]
    run_directory = tmp_path / "run"

    with start_process_pair(*settings, "--out", run_directory) as (primary, secondary):
        wait_for_output(secondary, "rows/s")
        for process in (primary, secondary):
            assert {address.is_loopback for address in list_socket_addresses(process)} == {True}
        secondary.terminate()
        for stderr, exit_code in map(wait_for_exit, (primary, secondary)):
            assert exit_code != 0
            assert "Stopped with a checkpoint" in stderr

    with start_process_pair("--resume", "train.checkpoint_rows=1", "--out", run_directory) as (primary, secondary):
        for _ in range(2):
            wait_for_output(secondary, "rows/s")
        secondary.kill()
        stderr, exit_code = wait_for_exit(primary)
        assert exit_code == 1
        assert "Another process of this run has stopped" in stderr
        assert "Traceback" not in stderr

    assert 10_000 < dlfm.train(out=run_directory, resume=True).summary["resumed_from_row"] < 48_000
    assert_runs_match(run_directory, dlfm.train(dlfm.load_config(None, settings)))


@pytest.mark.usefixtures("enable_selection")
def test_population_in_two_processes_matches_one_process(tmp_path):
    LOG.write_csv(tmp_path / "log.csv")
    settings = [f"data.train={tmp_path / 'log.csv'}", "train.keep_predictions=true", "search.strategy=population"]
    settings += ["search.past_winners=2", "search.cycle=1504", "train.epochs=1"]
    with start_process_pair(*settings, "--out", tmp_path / "run") as processes:
        assert [exit_code for _, exit_code in map(wait_for_exit, processes)] == [0, 0]
    assert_runs_match(tmp_path / "run", dlfm.train(dlfm.load_config(None, settings)))


def test_processes_with_different_data_are_rejected(tmp_path):
    LOG.write_csv(tmp_path / "log.csv")
    LOG.with_columns(label=1 - pl.col("label")).write_csv(tmp_path / "other.csv")
    arguments = [f"data.train={tmp_path / 'log.csv'}", "model.kind=lr", "--out", tmp_path / "run"]
    with start_process_pair(*arguments, secondary_arguments=[f"data.train={tmp_path / 'other.csv'}"]) as processes:
        for stderr, exit_code in map(wait_for_exit, processes):
            assert exit_code == 1
            assert "Processes 0 and 1 differ in their data" in stderr
