"""SGLang's benchmark, frontend and router, unchanged, against Updraft. Everything stays on 127.0.0.1."""

import concurrent.futures
import contextlib
import json
import os
import socket
import subprocess
import sys

import launch
import psutil
import pytest
import requests
import tokenizers
from harness import serve
from serving import DUMMY, load_of, scripted_model, tiny_model, wait_until

OFFLINE = os.environ | {"HF_HUB_OFFLINE": "1"}


@pytest.fixture(scope="module")
def model(tmp_path_factory, tokenizer_folder):
    return tiny_model(tmp_path_factory.mktemp("model"), tokenizer_folder)


# ---- bench_serving ----


def counter(server, name):
    with server.open("/metrics") as response:
        lines = response.read().decode().splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith(f"sglang:{name}{{"))


@pytest.mark.parametrize("backend", ["sglang", "sglang-oai", "sglang-oai-chat"])
def test_bench_serving(model, tmp_path, backend):
    report = tmp_path / "report.jsonl"
    with serve(model, *DUMMY, "--enable-metrics") as server:
        command = [sys.executable, launch.__file__, "sglang.bench_serving", "--backend", backend]
        command += ["--host", "127.0.0.1", "--port", server.port, "--output-file", report, "--output-details"]
        command += ["--dataset-name", "random-ids", "--num-prompts", 8, "--random-range-ratio", 1]
        command += [
            "--random-input-len",
            64,
            "--random-output-len",
            16,
            "--warmup-requests",
            1,
            "--flush-cache",
        ]
        result = subprocess.run(
            list(map(str, command)), capture_output=True, text=True, env=OFFLINE, cwd=tmp_path, timeout=180
        )
        assert result.returncode == 0, result.stdout + result.stderr
        # The server's own counts include the warm-up.
        assert (counter(server, "num_requests_total"), counter(server, "generation_tokens_total")) == (
            9,
            9 * 16,
        )
    summary = json.loads(report.read_text())
    assert not any(summary["errors"]) and all(summary["generated_texts"])
    assert (summary["completed"], summary["total_input_tokens"], summary["total_output_tokens"]) == (
        8,
        8 * 64,
        8 * 16,
    )


# ---- The frontend ----

SENTENCE = "The capital of France is Paris, they say."


@pytest.fixture(scope="module")
def sgl(tmp_path_factory, tokenizer_folder):
    """The frontend, with a back end that knows one sentence."""
    launch.stand_in_for_pytorch()
    import sglang

    script = tokenizers.Tokenizer.from_file(str(tokenizer_folder / "tokenizer.json")).encode(SENTENCE).ids
    with serve(scripted_model(tmp_path_factory.mktemp("scripted"), tokenizer_folder, [script])) as server:
        sglang.set_default_backend(sglang.RuntimeEndpoint(server.url))
        yield sglang


@pytest.mark.parametrize("streamed", [False, True])
def test_gen(sgl, streamed):
    @sgl.function
    def program(s):
        s += "The capital of" + sgl.gen("rest", max_tokens=20, stop=".", temperature=0)

    state = program.run(stream=streamed)
    if streamed:
        assert "".join(state.text_iter()) == SENTENCE.removesuffix(".")
    assert state["rest"] == " France is Paris, they say"


@pytest.mark.parametrize("choices", [[" Paris", " Rome", " Oslo"], [" Rome", " Paris or Oslo", " Paris"]])
def test_select(sgl, choices):
    @sgl.function
    def program(s):
        s += "The capital of France is" + sgl.select("city", choices=choices)

    assert program.run()["city"] == " Paris"


def test_gen_with_a_regex(sgl):
    @sgl.function
    def program(s):
        s += "The capital of" + sgl.gen("rest", regex=r" (France|Peru) is (Lima|Paris)", temperature=0)

    assert program.run()["rest"] == " France is Paris"


# ---- The router ----


def free_ports(count):
    with contextlib.ExitStack() as stack:
        return [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)
        ]


@contextlib.contextmanager
def route(servers, log_path):
    port, metrics_port = free_ports(2)
    url = f"http://127.0.0.1:{port}"
    command = [sys.executable, "-m", "sglang_router.launch_router", "--policy", "round_robin"]
    command += [
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
        "--worker-urls",
        *(server.url for server in servers),
    ]
    command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", str(metrics_port)]

    def has_all_workers():
        assert process.poll() is None, log_path.read_text()
        with contextlib.suppress(requests.ConnectionError):
            workers = requests.get(f"{url}/workers", timeout=60).json()["workers"]
            return sum(worker["is_healthy"] for worker in workers) == len(servers)
        return False

    with log_path.open("w") as log, subprocess.Popen(command, stdout=log, stderr=log, env=OFFLINE) as process:
        try:
            wait_until(has_all_workers)
            sockets = psutil.Process(process.pid).net_connections()
            assert {tuple(s.laddr) for s in sockets if s.status == psutil.CONN_LISTEN} == {
                ("127.0.0.1", port),
                ("127.0.0.1", metrics_port),
            }
            yield url
        finally:
            process.kill()


def ask(url, seed):
    """The reply's tokens and logprobs, or None if the request failed."""
    sampling = {"max_new_tokens": 60, "sampling_seed": seed, "ignore_eos": True}
    body = {"text": f"Story number {seed}:", "sampling_params": sampling, "return_logprob": True}
    response = requests.post(f"{url}/generate", json=body, timeout=120)
    return response.json()["meta_info"]["output_token_logprobs"] if response.ok else None


def test_the_router_outlives_a_server(model, tmp_path):
    flags = [*DUMMY, "--threads", 1, "--enable-metrics"]
    with (
        serve(model, *flags) as survivor,
        serve(model, *flags, status=-9) as victim,
        route([survivor, victim], tmp_path / "router.log") as url,
        concurrent.futures.ThreadPoolExecutor(8) as pool,
    ):
        during = [pool.submit(ask, url, seed) for seed in range(48)]
        wait_until(lambda: counter(victim, "num_requests_total") and load_of(victim)["num_running_reqs"])
        victim.process.kill()
        victim.process.wait()
        during = [future.result() for future in during]
        later = list(pool.map(lambda seed: ask(url, seed), range(48, 64)))

        survivor.call("/flush_cache?timeout=60")
        alone = [ask(survivor.url, seed) for seed in range(64)]
    assert None not in alone and later == alone[48:]
    assert any(during) and all(reply in (None, solo) for reply, solo in zip(during, alone[:48], strict=True))
