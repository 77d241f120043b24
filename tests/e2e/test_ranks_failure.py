"""A server over ranks: at rest, when it is told to stop, and when a rank is lost."""

import contextlib
import json
import os
import pathlib
import signal
import socket
import time

import pytest
from harness import Server
from rank_kit import MPIEXEC, ending, free_address, launching, needs_mpi
from serving import DUMMY, LONG, SHORT, post, read_response, tiny_model, wait_for_load, wait_until

pytestmark = needs_mpi


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    return (tiny_model(folder, None, vocab_size=256, num_hidden_layers=2), *DUMMY)


@pytest.fixture
def launch():
    with launching() as launch:
        yield launch
        launch.await_end()


def cpu_seconds(pids):
    ticks = (pathlib.Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13] for pid in pids)
    return sum(int(user) + int(system) for user, system in ticks) / os.sysconf("SC_CLK_TCK")


def start_endless_request(server):
    client = post(server, "/generate", LONG)
    wait_for_load(server, running=1)
    return client


def error_of(client):
    with client:
        response = read_response(client)
        assert response.status >= 500
        return json.load(response)["message"]


def test_idle_ranks_use_no_processor(launch, model):
    server = launch.serve(*model, "--tp-size", 2, "--pp-size", 2)
    answer = server.call("/generate", SHORT)["output_ids"]
    time.sleep(0.1)
    before = cpu_seconds(launch.processes())
    time.sleep(1)
    assert cpu_seconds(launch.processes()) - before < 0.05
    assert server.call("/generate", SHORT)["output_ids"] == answer
    server.process.terminate()
    assert ending(server.process) == (0, [])


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="there is one processor")
def test_ranks_have_cores_of_their_own(launch, model):
    server = launch.serve(*model, "--tp-size", 2)
    if "too few cores" in server.log():
        server.process.terminate()
        pytest.skip("there is one core")
    threads = {
        (task / "comm").read_text().strip(): os.sched_getaffinity(int(task.name))
        for task in pathlib.Path(f"/proc/{server.process.pid}/task").iterdir()
    }
    assert threads["engine"].isdisjoint(os.sched_getaffinity(launch.rank(1)))
    assert threads["updraft"] == os.sched_getaffinity(0)
    server.process.terminate()


@pytest.mark.parametrize("prefix", [(), (MPIEXEC, "-n", 2)], ids=["alone", "mpiexec"])
def test_ctrl_c_is_clean(launch, model, prefix):
    server = launch.serve(*model, "--tp-size", 2, prefix=prefix)
    os.killpg(server.process.pid, signal.SIGINT)
    assert ending(server.process) == (0, [])


def test_requests_finish_when_every_process_gets_sigterm(launch, model):
    server = launch.serve(*model, "--tp-size", 2)
    body = LONG | {"sampling_params": {"max_new_tokens": 1000, "ignore_eos": True}}
    with post(server, "/generate", body | {"stream": True}) as client:
        response = read_response(client)
        for pid in launch.processes():
            os.kill(pid, signal.SIGTERM)
        assert b'"completion_tokens":1000' in response.read().replace(b" ", b"")
    assert ending(server.process) == (0, [])
    assert launch.processes() == []


@pytest.mark.parametrize("flag", ["--tp-size", "--pp-size"])
def test_a_killed_rank_ends_the_requests_and_the_server(launch, model, flag):
    server = launch.serve(*model, flag, 2)
    client, victim = start_endless_request(server), launch.rank(1)
    os.kill(victim, signal.SIGKILL)
    reason = f"rank 1 (process {victim}) has ended"
    assert reason in error_of(client)
    assert ending(server.process) == (1, [f"updraft: {reason}"])
    assert launch.processes() == []


def test_a_rank_that_is_killed_at_rest(launch, model):
    server = launch.serve(*model, "--dp-size", 3)
    os.kill(launch.rank(2), signal.SIGKILL)
    status, (line,) = ending(server.process)
    assert status == 1 and "rank 2 (process" in line


@pytest.mark.parametrize("prefix", [(), (MPIEXEC, "-n", 2)], ids=["alone", "mpiexec"])
def test_a_hung_rank_ends_the_requests_and_the_server(launch, model, prefix):
    server = launch.serve(*model, "--tp-size", 2, "--watchdog-timeout", 1, prefix=prefix)
    os.kill(launch.rank(1), signal.SIGSTOP)
    assert "rank 1 has kept rank 0 waiting for 1 s" in error_of(post(server, "/generate", SHORT))
    status, (line,) = ending(server.process)
    assert status != 0 and "--watchdog-timeout" in line


def test_no_process_outlives_the_first_rank(launch, model):
    server = launch.serve(*model, "--tp-size", 3)
    with start_endless_request(server):
        server.process.kill()


@pytest.mark.parametrize("victim", [0, 1])
def test_a_killed_host_ends_the_other(launch, model, victim):
    flags = (*model, "--tp-size", 3, "--nnodes", 2, "--dist-init-addr", free_address())
    other = launch.start("serve", *flags, "--node-rank", 1)
    server = launch.serve(*flags)
    hosts = [server.process, other]
    with start_endless_request(server) as client:
        hosts.pop(victim).kill()
        assert victim == 0 or "rank" in error_of(client)
    status, lines = ending(hosts[0])
    assert (status, len(lines)) == (1, 1), hosts[0].log.read_text()


def test_ctrl_c_while_waiting_for_a_host(launch, model):
    process = launch.start(
        "serve", *model, "--port", 0, "--tp-size", 2, "--nnodes", 2, "--dist-init-addr", free_address()
    )
    wait_until(lambda: len(launch.processes()) == 4)
    os.killpg(process.pid, signal.SIGINT)
    assert ending(process) == (-signal.SIGINT, [])


def ports_of(pid):
    """Those on which a process listens."""
    sockets = set()
    for link in pathlib.Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):  # closed meanwhile
            sockets.add(os.readlink(link))
    rows = [line.split() for line in pathlib.Path(f"/proc/{pid}/net/tcp").read_text().splitlines()[1:]]
    return [int(row[1][-4:], 16) for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in sockets]


def knock(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


def test_a_connection_to_mpiexec_does_no_harm_on_one_host(launch, model):
    server = launch.serve(*model, "--tp-size", 2)
    (port,) = {port for pid in launch.processes() for port in ports_of(pid)} - {server.port}
    assert knock(port)
    assert len(server.call("/generate", SHORT)["output_ids"]) == 3
    server.process.terminate()
    assert ending(server.process) == (0, [])


def test_a_host_may_wait_for_the_first_ones_port(launch, model):
    address = free_address()
    flags = (*model, "--port", 0, "--tp-size", 2, "--nnodes", 2, "--dist-init-addr", address)
    first = launch.start("serve", *flags)
    wait_until(lambda: knock(int(address.partition(":")[2])))
    other = launch.start("serve", *flags, "--node-rank", 1)
    Server(first, first.log).process.terminate()
    assert ending(first) == ending(other) == (0, [])
