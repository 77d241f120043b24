"""Has a running `updraft serve` answer prompts, and stores the token ids. Run it again to resume."""

import argparse
import concurrent.futures
import json
import os
import pathlib
import sys
import urllib.error
import urllib.request
from typing import Any

# A proxy that the environment names could not reach a local server.
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def read_prompts(path: pathlib.Path) -> dict[int, Any]:
    """The messages of each line that is not blank, by line number."""
    prompts = {}
    with path.open(encoding="utf-8-sig") as lines:
        for number, line in enumerate(lines, 1):
            try:
                if line.strip():
                    prompts[number] = json.loads(line)["messages"]
            except (ValueError, KeyError, TypeError):
                sys.exit(f'{path}:{number}: each line must be {{"messages": [...]}}')
    return prompts


def resume(path: pathlib.Path) -> set[int]:
    """The lines that were answered. Drops a last record that an interruption cut short."""
    if not path.exists():
        return set()
    data = path.read_bytes()
    whole = data[: data.rfind(b"\n") + 1]
    answered = {json.loads(record)["line"] for record in whole.splitlines()}
    os.truncate(path, len(whole))
    return answered


def post(options: argparse.Namespace, route: str, body: dict[str, Any]) -> Any:
    headers = {"Content-Type": "application/json"}
    if options.api_key:
        headers["Authorization"] = f"Bearer {options.api_key}"
    request = urllib.request.Request(options.url.rstrip("/") + route, json.dumps(body).encode(), headers)
    with DIRECT.open(request) as response:
        return json.load(response)


def answer(options: argparse.Namespace, line: int, messages: Any) -> dict[str, Any]:
    prompt = post(options, "/tokenize", {"messages": messages})["tokens"]
    sampling = {
        "temperature": options.temperature,
        "max_new_tokens": options.max_new_tokens,
        "sampling_seed": line,
    }
    reply = post(options, "/generate", {"input_ids": prompt, "sampling_params": sampling})["output_ids"]
    return {"line": line, "prompt": prompt, "reply": reply}


def generate(options: argparse.Namespace, prompts: dict[int, Any]) -> int:
    """Appends each reply as it arrives. Returns how many prompts the server refused."""
    refused = 0
    pool = concurrent.futures.ThreadPoolExecutor(options.concurrency)
    try:
        lines = {pool.submit(answer, options, line, messages): line for line, messages in prompts.items()}
        with options.output.open("a") as output:
            for future in concurrent.futures.as_completed(lines):
                try:
                    print(json.dumps(future.result()), file=output, flush=True)
                except urllib.error.HTTPError as error:
                    if error.code != 400:
                        raise
                    refused += 1
                    print(f"{options.prompts}:{lines[future]}: {error.read().decode()}", file=sys.stderr)
    finally:
        pool.shutdown(cancel_futures=True)
    return refused


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", type=pathlib.Path, help='one {"messages": [...]} a line')
    parser.add_argument("output", type=pathlib.Path)
    parser.add_argument("--url", default="http://127.0.0.1:30000")
    parser.add_argument("--api-key")
    parser.add_argument("--temperature", type=float, default=0.7)
    parser.add_argument("--max-new-tokens", type=int, default=160)
    parser.add_argument("--concurrency", type=int, default=96)
    options = parser.parse_args()
    prompts = read_prompts(options.prompts)
    answered = resume(options.output)
    left = {line: messages for line, messages in prompts.items() if line not in answered}
    print(f"{len(left)} of {len(prompts)} prompts to answer", flush=True)
    try:
        refused = generate(options, left)
    except OSError as error:
        sys.exit(f"generating with {options.url} failed: {error}. Run again to resume")
    if refused:
        sys.exit(f"the server refused {refused} prompts")


if __name__ == "__main__":
    main()
