"""The web page in headless Chromium, against the real server."""

import base64
import contextlib
import json
import re

import pytest
from axe_playwright_python.sync_playwright import Axe
from harness import ROOT, serve
from image_kit import data_uri, encode, noise, write_model
from markdown_it import MarkdownIt
from page_kit import PATIENCE, chromium, listening, proxy_to, reciting_model
from playwright.sync_api import expect
from serving import wait_for_load

CHAT = "/v1/chat/completions"
KEY = "clé secret"
CODE = f"print('<b>')\n\n    # {'wide ' * 60}"
RICH = [
    "# Plan\n\nSome **bo",
    "ld** text, and `code`.\n\n1. one\n2. two\n   - inner\n\n``",
    f"`python\n{CODE}\n```\n\n",
    "| a " * 20 + "|\n" + "|--" * 20 + "|\n" + "| cell " * 20 + "|\n\n" + "unbroken" * 40,
]


def hostile_text(url):
    return [
        f"<script>fetch('{url}/script')</script> <img src={url}/img onerror=alert(1)> <link rel=prefetch>\n",
        "[1](javascript:alert(1)) [2](JaVaScRiPt:alert(1)) [3](data:text/html,x) <javascript:alert(1)>\n",
        f'![picture]({url}/picture) [safe]({url}/link"onmouseover="alert(1))\n',
        "```<svg/onload=alert(1)>\n</code></pre><h1>out</h1>",
    ]


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def outside():
    """Another site, which nothing may reach."""
    with listening(lambda handler: handler.send_error(404)) as site:
        yield site
        assert site.paths == []


@pytest.fixture(scope="module")
def model(browser, tmp_path_factory, outside):
    replies = {
        "h": ["Hello", " there"],
        "r": RICH,
        "x": hostile_text(outside.url),
        "e": ["Endless", " and on", " and on"],
        "t": ["<think>", "Let me *see*.", "</think>", "Forty-two."],
    }
    return reciting_model(tmp_path_factory.mktemp("model"), replies)


@pytest.fixture(scope="module")
def server(model):
    flags = ["--served-model-name", "<i>reciter</i>", "--speculative-algorithm", "NGRAM", "--log-requests"]
    with serve(model, *flags, "--reasoning-parser", "qwen3", "--threads", 1) as server:
        yield server


@pytest.fixture
def visit(browser):
    """Opens the page. By the test's end it must have had no error, and asked no other site for anything."""
    with contextlib.ExitStack() as stack:

        def visit(url, state="Ready|Busy", frozen=False, **options):
            context = stack.enter_context(browser.new_context(**options))
            context.set_default_timeout(PATIENCE)
            page = context.new_page()
            page.requests, page.errors = [], []
            page.on("request", lambda request: page.requests.append(request))
            page.on("pageerror", lambda error: page.errors.append(str(error)))
            page.on("dialog", lambda dialog: (page.errors.append(dialog.message), dialog.dismiss()))
            page.on("console", lambda message: message.type == "error" and page.errors.append(message.text))

            def check():
                assert [error for error in page.errors if "Failed to load resource" not in error] == []
                assert [r.url for r in page.requests if not r.url.startswith(url) or "?" in r.url] == []

            stack.callback(check)
            if frozen:
                page.clock.install(time=0)
                page.clock.pause_at(1000)
            page.goto(url)
            expect(page.locator("#state")).to_have_text(re.compile(state))
            return page

        yield visit


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def last_reply(page):
    """Once it has ended."""
    reply = page.locator(".turn").last.locator(".reply")
    reply.locator("footer").wait_for()
    return reply


def start(page, text):
    page.get_by_label("Message", exact=True).fill(text)
    page.keyboard.press("Enter")


def ask(page, text):
    start(page, text)
    return last_reply(page)


def configure(page, **settings):
    button(page, "Settings").click()
    for name, value in settings.items():
        page.locator(f"#settings [name={name}]").fill(str(value))
    button(page, "Done").click()


def last_body(page):
    return [request.post_data_json for request in page.requests if request.url.endswith(CHAT)][-1]


def conversation(page):
    return [message["content"] for message in last_body(page)["messages"]]


# ---- The chat ----


def test_a_conversation(visit, server):
    page = visit(server.url, permissions=["clipboard-read", "clipboard-write"])
    expect(page.locator("#model")).to_have_text("<i>reciter</i>")
    reply = ask(page, "r")
    assert reply.get_by_role("heading", name="Plan").count() == 1
    assert reply.locator("strong").inner_text() == "bold"
    assert reply.locator("ol ul li").inner_text() == "inner"
    assert reply.locator("td").count() == 20
    assert reply.locator(".facts").inner_text().startswith(f"{len(RICH) + 1} tokens")

    button(page, "Copy the code").click()
    assert page.evaluate("navigator.clipboard.readText()") == CODE
    page.evaluate(
        "window.clipboard = navigator.clipboard; delete Navigator.prototype.clipboard"
    )  # plain HTTP
    button(page, "Copy the reply").click()
    assert page.evaluate("clipboard.readText()") == "".join(RICH)

    expect(ask(page, "h").locator(".answer")).to_have_text("Hello there")
    assert conversation(page) == ["r", "".join(RICH), "h"]
    with page.expect_request("**" + CHAT):
        button(page, "Retry").click()
    expect(last_reply(page).locator(".answer")).to_have_text("Hello there")
    assert conversation(page) == ["r", "".join(RICH), "h"]

    button(page, "Edit the message").click()
    expect(page.locator("#prompt")).to_have_value("h")
    assert page.locator(".turn").count() == 1
    button(page, "New chat").click()
    ask(page, "oh")
    assert conversation(page) == ["oh"]


def test_a_reply_streams_until_it_is_stopped(visit, server):
    page = visit(server.url)
    for stop in [button(page, "Stop").click, lambda: page.keyboard.press("Escape")]:
        start(page, "Go, e")
        expect(page.locator("[aria-busy] .answer")).to_contain_text("Endless and on")
        wait_for_load(server, running=1)
        stop()
        expect(last_reply(page).locator(".facts")).to_contain_text(re.compile(r"Stopped · \d+ tokens"))
        wait_for_load(server, running=0)
        button(page, "Edit the message").click()

    start(page, "e")
    page.locator("[aria-busy] .answer p").wait_for()
    button(page, "New chat").click()
    wait_for_load(server, running=0)
    expect(page.locator("#welcome")).to_be_visible()


def test_reasoning_is_folded_away(visit, server):
    page = visit(server.url)
    reply = ask(page, "t")
    expect(reply.locator(".answer")).to_have_text("Forty-two.")
    expect(reply.locator("em")).to_be_hidden()
    reply.get_by_text("Reasoning").click()
    expect(reply.locator("em")).to_have_text("see", use_inner_text=True)
    ask(page, "h")
    assert conversation(page) == ["t", "Forty-two.", "h"]


def test_settings_reach_the_server_and_outlast_a_reload(visit, server):
    page = visit(server.url)
    sampling = {
        "temperature": 0,
        "top_p": 0.5,
        "top_k": 3,
        "repetition_penalty": 1.1,
        "max_tokens": 1,
        "seed": 7,
    }
    configure(page, system="Be brief.", **sampling)
    page.reload()
    expect(ask(page, "h").locator(".facts")).to_contain_text("Cut off at the token limit")
    assert last_body(page).items() >= sampling.items()
    assert last_body(page)["messages"][0] == {"role": "system", "content": "Be brief."}

    button(page, "Settings").click()
    button(page, "Reset").click()
    page.get_by_label("JSON schema").fill("{broken")
    page.keyboard.press("Escape")
    start(page, "h")
    expect(page.get_by_label("JSON schema")).to_be_focused()
    page.get_by_label("JSON schema").fill('{"const": "*a*"}')
    button(page, "Done").click()
    assert json.loads(ask(page, "h").locator("code").inner_text()) == "*a*"
    assert not last_body(page).keys() & sampling.keys()


def test_a_refused_message_does_not_spoil_later_ones(visit, server):
    page = visit(server.url)
    configure(page, top_p=0)
    expect(ask(page, "first h").get_by_role("alert")).to_contain_text("top_p")
    configure(page, top_p="")
    expect(ask(page, "second h").locator(".answer")).to_have_text("Hello there")
    assert conversation(page) == ["second h"]


def test_the_key_and_a_server_that_goes_and_comes_back(visit, model):
    with serve(model, "--api-key", KEY, "--threads", 1) as server:
        page = visit(server.url, state="Locked")
        expect(ask(page, "h").get_by_role("alert")).to_have_text("This server needs an API key.")
        for key, text in [("wrong", "The server refused this API key."), (KEY, "")]:
            button(page, "Enter the key").click()
            expect(page.get_by_label("API key")).to_be_focused()
            page.get_by_label("API key").fill(key)
            page.keyboard.press("Enter")
            expect(page.locator("#notice-text")).to_have_text(text)
        button(page, "Retry").click()
        expect(last_reply(page).locator(".answer")).to_have_text("Hello there")
        assert "secret" not in page.url + page.evaluate("JSON.stringify(localStorage)")

        page.reload()
        start(page, "e")
        page.locator("[aria-busy] .answer p").wait_for()
        server.process.kill()
        expect(last_reply(page).get_by_role("alert")).to_contain_text("The connection was lost")
        server.process.wait()
        server.process.returncode = 0  # as it was meant to end
    expect(page.locator("#notice-text")).to_have_text("The server cannot be reached.")

    with serve(model, "--port", server.port, "--served-model-name", "another"):
        page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")
        expect(page.locator("#model")).to_have_text("another")
        expect(page.locator("#notice")).to_be_hidden()


@pytest.mark.parametrize("slash", ["/", ""])
def test_below_a_proxys_prefix(visit, server, slash):
    with proxy_to(server, "/models/a.b") as proxy:
        page = visit(f"{proxy.url}/models/a.b{slash}")
        expect(ask(page, "h").locator(".answer")).to_have_text("Hello there")
        expect(page.get_by_role("link", name="OpenAPI")).to_have_attribute(
            "href", f"{proxy.url}/models/a.b/openapi.json"
        )


# ---- Images ----

GIVE_FILE = """([way, name, type, data]) => {
    const transfer = new DataTransfer();
    transfer.items.add(new File([Uint8Array.from(atob(data), c => c.charCodeAt(0))], name, {type}));
    const options = {bubbles: true, cancelable: true, dataTransfer: transfer, clipboardData: transfer};
    const event = new (way === "drop" ? DragEvent : ClipboardEvent)(way, options);
    return !document.getElementById("prompt").dispatchEvent(event);
}"""


def give_file(page, way, name, data, kind="image/png"):
    taken = page.evaluate(GIVE_FILE, [way, name, kind, base64.b64encode(data).decode()])
    assert taken


def test_images_are_dropped_pasted_and_picked(visit, tmp_path_factory):
    dropped, pasted, picked, removed = (encode(noise(64, 64, seed=seed)) for seed in range(4))
    with serve(write_model("qwen3_vl", tmp_path_factory), "--enable-metrics") as server:
        page = visit(server.url)
        configure(page, max_tokens=2)
        waiting = page.locator("#images img")
        for count, (way, data) in enumerate([("drop", dropped), ("paste", removed), ("paste", pasted)], 1):
            give_file(page, way, f"<{count}>.png", data)
            expect(waiting).to_have_count(count)
        with page.expect_file_chooser() as chooser:
            button(page, "Attach images").click()
        chooser.value.set_files({"name": "picked.png", "mimeType": "image/png", "buffer": picked})
        expect(waiting).to_have_count(4)
        button(page, "Remove <2>.png").click()
        give_file(page, "drop", "notes.pdf", b"%PDF", "application/pdf")
        expect(page.locator("#image-problem")).to_have_text("notes.pdf is not a PNG, JPEG or WebP image.")

        expect(ask(page, "What is this?").locator(".facts")).to_contain_text("token")
        *images, text = conversation(page)[0]
        assert [part["image_url"]["url"] for part in images] == [*map(data_uri, [dropped, pasted, picked])]
        assert text == {"type": "text", "text": "What is this?"}
        assert (
            page.locator(".message img").evaluate_all("all => all.map(img => img.naturalWidth)") == [64] * 3
        )
        assert re.search(r"encoded_pictures_total\S+ 3\n", server.open("/metrics").read().decode())
        expect(page.get_by_role("row", name="image encoder")).to_contain_text("cpu")


def test_a_model_of_text_takes_no_image(visit, server):
    page = visit(server.url)
    expect(page.locator("#attach")).to_be_hidden()
    give_file(page, "drop", "a.png", encode(noise(8, 8)))
    expect(page.locator("#image-problem")).to_have_text("This model does not take images.")


# ---- Text stays text ----


def test_hostile_text_stays_text(visit, server, outside):
    page = visit(server.url)
    pieces = hostile_text(outside.url)
    reply = ask(page, "".join(pieces) + " x").locator(".answer")
    assert page.locator(".message p").text_content() == "".join(pieces) + " x"
    assert pieces[0] + pieces[1] in reply.inner_text()
    assert reply.locator("pre").inner_text() == "</code></pre><h1>out</h1>"
    assert page.locator("#transcript").locator("script, img, link, h1, [onmouseover], [onload]").count() == 0
    links = reply.locator("a").evaluate_all("all => all.map(a => [a.textContent, a.origin, a.rel])")
    texts = [f"{outside.url}/script", f"{outside.url}/img", "Image: picture", "safe"]
    assert links == [[text, outside.url, "noopener noreferrer"] for text in texts]


def test_the_policy_stops_what_a_fault_in_the_page_might_do(visit, server, outside):
    page = visit(server.url)
    attempts = """async url => {
        const fails = action => Promise.resolve().then(action).then(() => false, () => true);
        const load = (tag, properties) => new Promise((onload, onerror) =>
            document.body.append(Object.assign(document.createElement(tag), properties, {onload, onerror})));
        return Promise.all([
            fails(() => fetch(url, {mode: "no-cors"})),
            fails(() => load("img", {src: url})),
            fails(() => load("link", {rel: "stylesheet", href: url})),
            fails(() => load("script", {src: url})),
            fails(() => document.body.innerHTML = "<b>"),
        ]);
    }"""
    assert page.evaluate(attempts, outside.url) == [True] * 5
    assert outside.paths == []
    page.close()
    page.errors.clear()
    page.requests.clear()


# ---- The charts ----


def test_the_charts_move(visit, server):
    page = visit(server.url)
    expect(page.get_by_role("row", name="attention, 1/1 heads of 32").first).to_contain_text("cpu")
    expect(page.locator("#first-token b")).to_have_text("–")
    prompt = "A prompt that is long enough to be worth caching. "
    server.call(CHAT, {"messages": [{"role": "user", "content": prompt + "h"}]})
    start(page, prompt + "e")
    for chart in ["throughput", "first-token", "kv-use", "cache-hits", "drafts"]:
        expect(page.locator(f"#{chart} svg")).to_have_attribute(
            "aria-label", re.compile("at most [0.<]*[1-9]")
        )
        assert page.locator(f"#{chart} path").first.bounding_box()["height"] > 0
    expect(page.locator("#state")).to_have_text("Busy")
    expect(page.locator("#throughput .note")).to_have_text("1 running, 0 waiting")
    page.keyboard.press("Escape")
    page.locator("#cache-hits svg").hover()
    expect(page.locator("#cache-hits .note")).to_have_text(re.compile(r"\d+ s ago"))
    assert "POST /v1/chat" in server.log() and "/stats" not in server.log()


def test_a_hidden_tab_asks_for_nothing(visit, server):
    page = visit(server.url, frozen=True)
    set_hidden = """value => {
        Object.defineProperty(document, "hidden", {value, configurable: true});
        document.dispatchEvent(new Event("visibilitychange"));
    }"""
    page.evaluate(
        "const real = fetch; window.asked = 0; window.fetch = (...all) => (asked++, real(...all)); 0"
    )
    page.evaluate(set_hidden, True)
    page.clock.run_for(60_000)
    assert page.evaluate("asked") == 0
    page.evaluate(set_hidden, False)
    assert page.evaluate("asked") == 1


# ---- Keyboards, screen readers and phones ----


def test_the_keyboard_alone(visit, server):
    page = visit(server.url)

    def focused():
        return page.evaluate("document.activeElement.ariaLabel ?? document.activeElement.innerText")

    for key in ["a", "Shift+Enter", "h", "Enter"]:
        page.keyboard.press(key)
    expect(page.locator("#announcer")).to_have_text("Hello there")
    assert conversation(page) == ["a\nh"] and focused() == "Message"
    for name in ["Edit the message", "Retry", "Copy the reply", "Conversation", "Settings"]:
        page.keyboard.press("Shift+Tab")
        assert focused() == name
        assert page.evaluate("getComputedStyle(document.activeElement).outlineStyle") == "solid"
    page.keyboard.press("Enter")
    expect(page.get_by_label("System prompt")).to_be_focused()
    page.keyboard.press("Escape")
    assert focused() == "Settings"


def test_axe_finds_no_fault_in_labels_roles_or_contrast(visit, server):
    page = visit(server.url, reduced_motion="reduce")
    ask(page, "r")
    configure(page, top_p=0)
    ask(page, "h")
    for _ in ["the chat", "the settings"]:
        for scheme, options in [("light", {}), ("dark", {"runOnly": ["color-contrast"]})]:
            page.emulate_media(color_scheme=scheme)
            results = Axe().run(page, options=options | {"resultTypes": ["violations"]})
            assert results.violations_count == 0, results.generate_report()
        button(page, "Settings").dispatch_event("click")


def test_a_phone_has_no_sideways_scroll(visit, server):
    page = visit(server.url, viewport={"width": 320, "height": 640}, is_mobile=True, has_touch=True)
    too_wide = """() => [...document.querySelectorAll("html, header, #scroller, #monitor, dialog")]
        .filter(node => node.scrollWidth > Math.min(node.clientWidth, 320))
        .map(node => node.id || node.tagName)"""
    expect(page.locator("#model")).to_have_text("i>", use_inner_text=True)  # its name after the last slash
    ask(page, "w" * 200 + "r")
    expect(page.locator("#throughput")).to_be_hidden()
    assert page.evaluate(too_wide) == []
    for name, shown in [("Charts", "#throughput"), ("Settings", "#settings")]:
        button(page, name).tap()
        expect(page.locator(shown)).to_be_visible()
        assert page.evaluate(too_wide) == []


# ---- Markdown, as the modules of web/ ----

DOCUMENTS = [
    "# One\n\ntext\nmore\n\n### Two *big*\n\nTitle\n=====\n\nOther\n---\n\n***\n\n#no",
    "*a* **b** ***c*** _d_ __e__ ~~f~~ **g *h* i** *j **k** l* ***m* n** *o**p**q* **Note:** r",
    "snake_case_name, 2 * 3 * 4, a*b*c, **open, ~5 to ~6, \\*not\\* \\a, __init__.py, ** no **",
    "`a` ``b ` c`` ` d ` `*e*` *f `*` g* `open",
    '[a](https://a.test/x_(y)) [*b*](http://b.test "t") <https://c.test/d>',
    "[e] [f] (g) **[h](mailto:h@i.test)**",
    "- a\n- b\n  - c\n\n    d\n- e\n\n3. f\n4. g\n   1. h\n\n+ i\n* j\n\nafter",
    "> a\n> b\n>\n> - c\n> > d\n\n> ```\n> e\n> ```",
    "```c\nint a;\n\n\t*b* # c\n```\n~~~\n```\n~~~\n````\n```\n````\n```\n\nafter a blank\n```",
    "1. run\n\n   ```sh\n   make\n     test\n   ```\n2. done",
    "before\n\n| a | *b* | c |\n|:--|:-:|--:|\n| 1 | `x\\|y` | |\n\nd | e\n--- | ---\n2 | 3",
    "| not |\n| one |",
    "a\r\nb\r\n\r\n- c\r\n",
]

# Both trees, as text, less what differs on purpose: wrappers, the levels of headings and the forms of lists.
OUTLINE = """function outline(node, ours) {
    if (node.nodeType === Node.TEXT_NODE) return node.data.replaceAll("\\n", "");
    if (node.className === "code-bar") return "";
    let tag = node.localName;
    if (tag === "pre") return `<pre>${ours ? node.textContent : node.textContent.slice(0, -1)}</pre>`;
    const inside = [...node.childNodes].map(child => outline(child, ours)).join("");
    if (node.matches("div, span, body, li > p")) return inside;
    if (ours) tag = tag === "del" ? "s" : tag.replace(/^h(\\d)/, (_, level) => `h${level - 2}`);
    const details = [node.href, node.start, (node.style.textAlign || node.className).replace("left", "")];
    return `<${tag} ${details}>${inside}</${tag}>`;
}"""


@pytest.fixture(scope="module")
def modules(browser, server):
    with browser.new_context() as context:
        context.route(
            "**/web/*", lambda route: route.fulfill(path=ROOT / "web" / route.request.url.split("/")[-1])
        )
        page = context.new_page()
        page.goto(server.url + "/model_info")  # any page without a policy
        page.evaluate("import('/web/markdown.js').then(module => { window.Markdown = module.Markdown; })")
        page.evaluate(
            """() => window.render = (pieces, Kind = Markdown) => {
                const view = new Kind(document.createElement("div"));
                for (const piece of pieces) view.append(piece);
                view.flush();
                return view.root;
            }"""
        )
        yield page


def test_markdown_agrees_with_markdown_it(modules):
    oracle = MarkdownIt("commonmark", {"html": False, "breaks": True}).enable(["table", "strikethrough"])
    both = f"""([text, html]) => {{
        {OUTLINE}
        const theirs = new DOMParser().parseFromString(html, "text/html").body;
        return [outline(render([text]), true), outline(theirs, false)];
    }}"""
    for text in DOCUMENTS:
        ours, theirs = modules.evaluate(both, [text, oracle.render(text)])
        assert ours == theirs, text


def test_markdown_is_the_same_however_it_is_cut(modules):
    differing = """texts => texts.filter(text => {
        const whole = render([text]).innerHTML;
        const cuts = text.length < 1000 ? [...text].map((_, at) => [text.slice(0, at), text.slice(at)]) : [];
        return [[...text], ...cuts].some(pieces => render(pieces).innerHTML !== whole);
    })"""
    long_lines = [start + "*long* line " * 100 + "\nend" for start in ["```\n", "a|b\n-|-\n|"]]
    assert modules.evaluate(differing, DOCUMENTS + long_lines) == []


@pytest.mark.parametrize("unit", ["word *a* ", "line\n", "- item\n", "a|b\n-|-\n", "> ", "*a [b ", "```\n"])
def test_markdown_takes_linear_work_and_bounded_depth(modules, unit):
    measure = """([unit, length]) => {
        let parsed = 0;
        class Counting extends Markdown {
            parseLine(line) { parsed += line.length + 1; super.parseLine(line); }
        }
        const depthOf = node => 1 + Math.max(0, ...[...node.children].map(depthOf));
        const text = unit.repeat(length / unit.length) + " c*".repeat(100);
        return [depthOf(render(text.match(/[^]{1,50}/g), Counting)), parsed / text.length];
    }"""
    depth, times_parsed = modules.evaluate(measure, [unit, 20_000])
    assert depth < 50 and times_parsed < 15
