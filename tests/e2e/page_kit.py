"""A browser for the tests of the web page, and a model that recites what they need."""

import contextlib
import http.client
import http.server
import json
import shutil
import threading

import pytest
import tokenizers
from harness import SANITIZED
from playwright.sync_api import expect, sync_playwright
from serving import END_TOKEN, scripted_model

PATIENCE = 60_000  # ms; it is spent only by a test that fails
expect.set_options(timeout=PATIENCE)


@contextlib.contextmanager
def chromium():
    """The system's own; Playwright downloads none."""
    path = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not path:
        pytest.skip("Chromium is not installed; run make setup FOR=test")
    if SANITIZED:
        pytest.skip("the page is the same in every build, and test_openapi.py calls its routes")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


def reciting_model(folder, replies):
    """Answers a message that ends with a key of `replies`, which is one character, with that list of pieces.

    Each piece is one token. A piece that is repeated last goes on for ever.
    """
    bytes_level = tokenizers.pre_tokenizers.ByteLevel
    names = ["<pad>", "<start>", "<end>", *sorted(bytes_level.alphabet())]
    assert names[END_TOKEN] == "<end>"
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({name: i for i, name in enumerate(names)}, []))
    tokenizer.pre_tokenizer = bytes_level(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(names[:3])
    tokenizer.add_tokens([piece for pieces in replies.values() for piece in pieces])

    source = folder / "tokenizer"
    source.mkdir()
    tokenizer.save(str(source / "tokenizer.json"))
    template = "{% for message in messages %}{{ message.role }}: {{ message.content }}{% endfor %}"
    (source / "tokenizer_config.json").write_text(
        json.dumps({"chat_template": template, "eos_token": "<end>"})
    )
    (folder / "generation_config.json").write_text(json.dumps({"top_k": 1}))
    scripts = [[tokenizer.token_to_id(name) for name in [key, *pieces]] for key, pieces in replies.items()]
    return scripted_model(
        folder, source, [ids if ids[-1] == ids[-2] else [*ids, END_TOKEN] for ids in scripts]
    )


@contextlib.contextmanager
def listening(answer):
    """An HTTP server that calls answer(handler). It has a `url`, and the `paths` that it was asked for."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.server.paths.append(self.path)
            answer(self)

        do_POST = do_GET

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url, server.paths = f"http://127.0.0.1:{server.server_port}", []
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def proxy_to(server, prefix):
    """A reverse proxy that serves `server` below a prefix."""

    def forward(handler):
        if not handler.path.startswith(prefix):
            return handler.send_error(404)
        body = handler.rfile.read(int(handler.headers.get("Content-Length", 0)))
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", server.port)) as connection:
            connection.request(
                handler.command, handler.path.removeprefix(prefix) or "/", body, handler.headers
            )
            response = connection.getresponse()
            handler.send_response(response.status)
            for name in ["Content-Type", "Content-Security-Policy"]:
                handler.send_header(name, response.getheader(name, ""))
            handler.end_headers()
            handler.wfile.write(response.read())

    return listening(forward)
