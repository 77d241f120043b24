"""The ways of starting ranks. Each must give the text of one rank, and leave no process."""

import ctypes
import json
import os
import shutil
import subprocess
import sys

import pytest
from harness import BUILD, SANITIZED, UPDRAFT, failure, run, tool
from rank_kit import MPIEXEC, ending, free_address, launching, needs_mpi, output
from serving import wait_until
from tiny_models import MODELS

pytestmark = needs_mpi
SAMPLE = ("--prompt", "Hello", "--max-new-tokens", 24, "--seed", 7, "--ignore-eos")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return MODELS["qwen3_moe-normed"].write(tmp_path_factory.mktemp("model") / "café au lait")


@pytest.fixture(scope="module")
def text(model):
    result = run("generate", model, *SAMPLE)
    assert len(set(result.stdout)) > 5, result
    return result.stdout


@pytest.fixture
def launch():
    with launching() as launch:
        yield launch
        launch.await_end()


def on_hosts(ranks, hosts, address):
    flags = ("--tp-size", ranks, "--nnodes", hosts, "--dist-init-addr", address)
    return [(*flags, "--node-rank", node) for node in range(hosts)]


@pytest.mark.parametrize("transport", ["self,sysv", "tcp"])
def test_every_exchange_on_mpi(launch, transport):
    options = {"prefix": (MPIEXEC, "-n", 3), "program": tool("ranks"), "env": {"UCX_TLS": transport}}
    assert output(launch.start("check", "tp-size=3", **options)) == ""


def test_five_ranks_on_one_core(launch, model, text):
    core = min(os.sched_getaffinity(0))
    process = launch.start("generate", model, *SAMPLE, "--tp-size", 5, prefix=("taskset", "-c", core))
    assert output(process) == text
    assert process.log.read_text() == ""
    assert launch.processes() == []


def test_under_mpiexec(launch, model, text):
    process = launch.start("generate", model, *SAMPLE, "--tp-size", 3, prefix=(MPIEXEC, "-n", 3))
    assert output(process) == text


def test_one_task_of_a_launcher_starts_the_others(launch, model, text):
    process = launch.start("generate", model, *SAMPLE, "--tp-size", 2, prefix=(MPIEXEC, "-n", 1))
    assert output(process) == text


def test_hosts_may_start_in_any_order_and_have_their_own_paths(launch, model, text, tmp_path):
    first, second = on_hosts(3, 2, free_address())
    other = launch.start(
        "generate", shutil.copytree(model, tmp_path / "copy"), *second, "--log-level", "info"
    )
    wait_until(lambda: "host 1 of 2 is waiting" in other.log.read_text())
    assert output(launch.start("generate", model, *SAMPLE, *first)) == text
    assert output(other) == ""


# MPICH's UCX reads its devices from /sys, and would find shared memory between the namespaces.
OWN_SYS = ("unshare", "--mount", "sh", "-c", 'mount -t sysfs sysfs /sys && exec "$@"', "sh")


def join_namespaces(launch):
    """Two new network namespaces with a cable between them, as the prefixes that run a command in each."""
    if not all(map(shutil.which, ["unshare", "nsenter", "ip"])):
        pytest.skip("unshare, nsenter or ip is missing")
    if subprocess.run(["unshare", "--net", *OWN_SYS, "true"], capture_output=True).returncode:
        pytest.skip("network and mount namespaces cannot be made here")
    holders = [launch.start("--net", "sh", "-c", "echo; exec sleep 600", program="unshare") for _ in "ab"]
    wait_until(lambda: all(holder.out.read_text() for holder in holders))
    prefixes = [("nsenter", "--net", "--target", str(holder.pid)) for holder in holders]
    cable = f"ip link add cable type veth peer name cable netns {holders[1].pid}"
    if subprocess.run([*prefixes[0], *cable.split()], capture_output=True).returncode:
        pytest.skip("this kernel has no veth")
    for host, prefix in enumerate(prefixes):
        script = f"ip address add 192.0.2.{host + 1}/24 dev cable; ip link set cable up; ip link set lo up"
        subprocess.run([*prefix, "sh", "-ec", script], check=True)
    for prefix in prefixes:
        wait_until(lambda show=(*prefix, "ip", "link"): b"state UP" in subprocess.check_output(show))
    return holders, prefixes


def bytes_received(holder):
    with open(f"/proc/{holder.pid}/net/dev") as devices:
        return next(int(line.split()[1]) for line in devices if line.split()[0] == "cable:")


def test_across_two_network_namespaces(model, text):
    with launching() as launch:
        holders, prefixes = join_namespaces(launch)

        cable_only = {"UCX_TLS": "tcp", "UCX_NET_DEVICES": "cable"}
        hosts = [
            launch.start("generate", model, *SAMPLE, *flags, prefix=(*prefix, *OWN_SYS), env=cable_only)
            for flags, prefix in zip(on_hosts(3, 2, "192.0.2.1:5000"), prefixes, strict=True)
        ]
        assert [output(host) for host in hosts] == [text, ""]
        assert all(bytes_received(holder) > 50_000 for holder in holders)


def test_chat_keeps_its_input(launch, model, tmp_path):
    (tmp_path / "chat.jinja").write_text("{% for m in messages %}{{ m.content }}{% endfor %}")
    chat = ("chat", model, "--chat-template", tmp_path / "chat.jinja", *SAMPLE[2:])
    alone, shared = (run(*chat, *flags, input="One\nTwo\n") for flags in [(), ("--pp-size", 2)])
    assert (shared.returncode, shared.stderr) == (0, "")
    assert shared.stdout == alone.stdout != ""


def test_perplexity_against_a_reference_on_one_rank(launch, model, tmp_path):
    (tmp_path / "text").write_text("The quick brown fox jumps over the lazy dog. " * 2)
    flags = ("--text-file", tmp_path / "text", "--window", 32, "--reference", model, "--json", "--tp-size", 2)
    scores = json.loads(output(launch.start("perplexity", model, *flags, prefix=(MPIEXEC, "-n", 2))))
    assert scores["top1_agreement"] == 1
    assert scores["perplexity"] == json.loads(run("perplexity", model, *flags[:-2]).stdout)["perplexity"]


@pytest.mark.parametrize("command", ["quantize", "doctor"])
def test_commands_of_one_rank(command):
    assert f"{command} runs on one rank" in failure(run(command, "model", "--tp-size", 2))


class Error(ctypes.Structure):
    _fields_ = (("status", ctypes.c_int), ("message", ctypes.c_char * 4096))


def open_twice(model):
    """Runs in a process of its own, which is no Updraft program."""
    library, error = ctypes.CDLL(str(BUILD / "libupdraft.so")), Error()
    library.ud_options_new.restype = library.ud_engine_open.restype = ctypes.c_void_p
    options = ctypes.c_void_p(library.ud_options_new())
    for name, value in [("model-path", model), ("tp-size", "2")]:
        library.ud_options_set(options, name.encode(), value.encode(), ctypes.byref(error))
    cores = os.sched_getaffinity(0)
    engine = library.ud_engine_open(options, ctypes.byref(error))
    assert engine, error.message
    assert os.sched_getaffinity(0) == cores and not ctypes.CDLL(None).getenv(b"PMI_FD")
    library.ud_engine_close(ctypes.c_void_p(engine))
    assert not library.ud_engine_open(options, ctypes.byref(error))
    print(error.message.decode())


@pytest.mark.skipif(SANITIZED, reason="Python cannot load a sanitized library")
def test_the_library_has_ranks_once(launch, model):
    code = "import sys, test_ranks_start; test_ranks_start.open_twice(sys.argv[1])"
    process = launch.start("-c", code, model, program=sys.executable, env={"PYTHONPATH": ":".join(sys.path)})
    assert "only one engine can have more than one rank" in output(process)
    assert "2 ranks have joined" in process.log.read_text()


# ---- Starts that cannot work ----


def test_without_the_module_the_install_command_is_given(launch, model, text, tmp_path):
    program = shutil.copy(UPDRAFT, tmp_path)
    assert output(launch.start("generate", model, *SAMPLE, program=program)) == text
    status, (line,) = ending(launch.start("generate", model, *SAMPLE, "--tp-size", 2, program=program))
    assert status == 1 and "2 ranks need MPI" in line and "apt-get install mpich libmpich-dev" in line


def test_without_mpich_the_install_command_is_given(launch, model, tmp_path):
    module = (BUILD / "libupdraft_mpi.so").read_bytes()
    (tmp_path / "libupdraft_mpi.so").write_bytes(module.replace(b"libmpi", b"libabs"))
    program = shutil.copy(UPDRAFT, tmp_path)
    _, (line,) = ending(launch.start("generate", model, *SAMPLE, "--tp-size", 2, program=program))
    assert "cannot load" in line and "libabs" in line and "apt-get install mpich" in line


@pytest.mark.parametrize("prefix", [(), (MPIEXEC, "-n", 3)], ids=["alone", "mpiexec"])
def test_a_reason_that_every_rank_has_is_given_once(launch, tmp_path, prefix):
    status, (line,) = ending(launch.start("generate", tmp_path, *SAMPLE, "--tp-size", 3, prefix=prefix))
    assert status != 0 and "config.json" in line


def test_a_reason_of_another_host_reaches_the_first(launch, model, tmp_path):
    first, second = on_hosts(4, 2, free_address())
    hosts = [launch.start("generate", model, *SAMPLE, *first), launch.start("generate", tmp_path, *second)]
    (status, (line,)), (other_status, (other_line,)) = map(ending, hosts)
    assert (status, other_status) == (1, 1)
    assert line.startswith(("updraft: rank 2: ", "updraft: rank 3: ")) and f"{tmp_path}" in line
    assert "config.json" in line and "config.json" in other_line


@pytest.mark.parametrize(
    ("flags", "message"),
    [(("--ep-size", 2), "--ep-size differs from rank 0's"), (("--tp-size", 4), "host 0 has 2 ranks in all")],
)
def test_hosts_with_different_flags(launch, model, flags, message):
    first, second = on_hosts(2, 2, free_address())
    hosts = [launch.start("generate", model, *SAMPLE, *own) for own in [first, second + flags]]
    (status, _), (other_status, (line,)) = map(ending, hosts)
    assert status != 0 and other_status == 1 and message in line


@pytest.mark.parametrize("node", [0, 1])
def test_a_host_that_never_comes(launch, model, node):
    flags = on_hosts(2, 2, free_address())[node]
    status, (line,) = ending(launch.start("generate", model, *SAMPLE, *flags, "--dist-timeout", 0.3))
    assert status == 1 and "not all of the 2 hosts met" in line


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--prompt", "Hi", "--tp-size", 3), "the launcher has started 2 processes"),
        (("--prompt-file", "absent.txt", "--tp-size", 2), "absent.txt"),
    ],
)
def test_mpiexec_ends_if_the_first_rank_never_joins(launch, model, flags, message):
    status, (line,) = ending(launch.start("generate", model, *flags, prefix=(MPIEXEC, "-n", 2)))
    assert status != 0 and message in line
