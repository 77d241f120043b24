"""Keys, tokens and the passwords in addresses appear in nothing that Updraft prints or serves."""

import pytest
import tiny_vision
from harness import run, serve
from image_kit import QWEN_IMAGE
from mock_hub import Hub, dead_endpoint, running
from requests_kit import CHAT, REPORTS
from samples import chat_model

SECRET = "s3cr3t"
USER, ADMIN = f"user-{SECRET}", f"admin-{SECRET}"


def with_password(url):
    return url.replace("://", f"://me:{SECRET}@")


def test_a_server_at_its_most_talkative(tmp_path):
    model = tiny_vision.write("qwen3_vl", tmp_path / "model")
    (tmp_path / "keys.yaml").write_text(f"admin-api-key: {ADMIN}\n")
    flags = ["--api-key", USER, "--config", tmp_path / "keys.yaml", "--download-dir", tmp_path / "cache"]
    flags += ["--log-level", "debug", "--log-requests", "--enable-metrics", "--max-total-tokens", 512]
    flags += ["--allowed-media-domains", "127.0.0.1"]
    with running(Hub("org/model")) as hub, dead_endpoint() as dead:
        hub.publish({path.name: path.read_bytes() for path in model.iterdir()})
        env = {"HF_ENDPOINT": with_password(hub.url), "HF_TOKEN": f"hf_{SECRET}", "HF_HUB_OFFLINE": "0"}
        addresses = [with_password(dead), f"{dead}/a.png?key={SECRET}", f"me:{SECRET}@127.0.0.1/a.png"]
        addresses += [with_password(dead).replace("http", "ftp"), with_password("file://127.0.0.1/a.png")]
        requests = [(path, None) for path in [*REPORTS, "/", "/model_info", "/v1/models", "/openapi.json"]]
        requests += [("/flush_cache", None), (f"/nothing?api_key={USER}", None), (CHAT, b"{")]
        requests += [("/generate", {"text": QWEN_IMAGE, "image_data": address}) for address in addresses]
        requests += [("/generate", {"text": "a", "sampling_params": {"max_new_tokens": 1}})]
        statuses = set()
        with serve("org/model", *flags, env=env | {"no_proxy": "*"}) as server:
            for key in [USER, ADMIN, f"wrong-{SECRET}"]:
                for path, body in requests:
                    with server.open(path, body, {"Authorization": f"Bearer {key}"}) as response:
                        assert SECRET not in f"{response.headers}{response.read().decode()}", (path, body)
                        statuses.add(response.status)
            assert "/generate" in server.log() and SECRET not in server.log()
    assert statuses == {200, 400, 401, 404}
    assert not any(SECRET.encode() in path.read_bytes() for path in tmp_path.glob("cache/**/*.json"))


@pytest.mark.parametrize("flag", ["model-path", "tokenizer-path", "chat-template", "config", "prompt-file"])
def test_an_address_given_for_a_file(tmp_path, flag):
    words = {"--model-path": chat_model(tmp_path), f"--{flag}": with_password("https://127.0.0.1/file")}
    result = run("generate", *(word for pair in words.items() for word in pair), input="a")
    assert result.returncode and result.stderr and SECRET not in result.stdout + result.stderr


@pytest.mark.parametrize("word", [f"api-key={SECRET}", f"—api-key={SECRET}", f"HF_TOKEN={SECRET}"])
def test_a_key_that_missed_its_flag(word):
    result = run("serve", "./model", word)
    assert "unexpected argument" in result.stderr and SECRET not in result.stderr


@pytest.mark.parametrize(
    "proxy", ["{dead}", "http://me:{secret}@127.0.0.1:port", "me:{secret}@127.0.0.1:port"]
)
def test_a_proxy_that_fails(tmp_path, proxy):
    with dead_endpoint() as dead:
        proxy = proxy.format(dead=with_password(dead), secret=SECRET)
        env = {"HF_ENDPOINT": with_password(dead), "HF_HOME": str(tmp_path), "HF_TOKEN": f"hf_{SECRET}"}
        env |= {"http_proxy": proxy, "no_proxy": "", "NO_PROXY": "", "HF_HUB_OFFLINE": "0"}
        result = run("generate", "org/model", "--prompt", "a", "--log-level", "debug", env=env)
    assert "cannot download" in result.stderr and SECRET not in result.stdout + result.stderr
