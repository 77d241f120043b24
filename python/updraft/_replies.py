"""From a ud_output to a reply, which is field for field that of /generate."""

import ctypes
import itertools
from collections.abc import Iterable
from typing import Any, cast

from ._abi import Finish, Output
from ._prompts import Prompt
from .types import FinishReason, Logprob, MetaInfo, Reply


def shortest(value: float) -> float:
    """The shortest decimal that is read as this 32-bit float, as the server writes it."""
    for form in ("%.6g", "%.7g", "%.8g"):
        if ctypes.c_float(decimal := float(form % value)).value == value:
            return decimal
    return float(f"{value:.9g}")


def _ratio(above: int, below: int) -> float:
    return shortest(ctypes.c_float(above / max(below, 1)).value)


def _triples(logprobs: Iterable[float], tokens: Iterable[int]) -> list[Logprob]:
    return list(zip(map(shortest, logprobs), tokens, itertools.repeat(None)))


def _list_scores(side: str, pointer: Any, fields: dict[str, Any]) -> dict[str, list[Any]]:
    """The prompt's or the output's lists. Those that were asked for are there even when empty."""
    scores = pointer[0] if pointer else None
    count = scores.count if scores else 0
    lists: dict[str, list[Any]] = {
        f"{side}_token_logprobs": _triples(scores.logprobs[:count], scores.tokens[:count]) if scores else []
    }
    if width := fields.get("top_logprobs_num"):
        rows = [slice(i * width, (i + 1) * width) for i in range(count)]
        lists[f"{side}_top_logprobs"] = [
            _triples(scores.top_logprobs[row], scores.top_tokens[row]) for row in rows if scores
        ]
    if width := fields.get("token_ids_logprob_count"):
        rows = [slice(i * width, (i + 1) * width) for i in range(count)]
        lists[f"{side}_token_ids_logprobs"] = [
            _triples(scores.listed_logprobs[row], fields["token_ids_logprob"]) for row in rows if scores
        ]
    return lists


def _logprobs(output: Output, fields: dict[str, Any]) -> dict[str, Any]:
    inputs = _list_scores("input", output.prompt_scores, fields)
    if output.prompt_scores and output.unscored_token >= 0:
        for name, scores in inputs.items():
            scores.insert(0, (None, output.unscored_token, None) if name == "input_token_logprobs" else None)
    outputs = _list_scores("output", output.scores, fields)
    return {**inputs, **outputs, "output_token_logprobs_length": output.completion_tokens}


def _speculation(output: Output) -> dict[str, Any]:
    counts = output.speculation[0]
    if not counts.rounds:
        return {}
    return {
        "spec_verify_ct": counts.rounds,
        "spec_num_proposed_drafts": counts.proposed,
        "spec_num_correct_drafts": counts.accepted,
        "spec_accept_length": _ratio(output.completion_tokens, counts.rounds),
        "spec_accept_rate": _ratio(counts.accepted, counts.proposed),
        "spec_correct_drafts_histogram": counts.histogram[: counts.histogram_length],
    }


def _finish_reason(output: Output) -> FinishReason | None:
    match output.finish:
        case Finish.STOP_TOKEN:
            return {"type": "stop", "matched": output.matched_token}
        case Finish.STOP_STRING:
            return {"type": "stop", "matched": output.matched_text.decode()}
        case Finish.LENGTH:
            return {"type": "length", "length": output.completion_tokens}
        case Finish.ABORT:
            return {"type": "abort", "message": "Aborted", "status_code": None, "err_type": None}
        case Finish.ERROR:
            raise output.error[0].exception()
    return None


def read_output(output: Output, prompt: Prompt, seconds: float) -> Reply:
    """What is new in one sample. Raises the error with which it ended, if any."""
    meta: dict[str, Any] = {
        "id": prompt.id,
        "finish_reason": _finish_reason(output),
        "prompt_tokens": output.prompt_tokens,
        "completion_tokens": output.completion_tokens,
        "cached_tokens": output.cached_tokens,
        "reasoning_tokens": output.reasoning_tokens,
        "num_retractions": output.retractions,
        "weight_version": "default",
    }
    if prompt.fields.get("return_logprob"):
        meta |= _logprobs(output, prompt.fields)
    if output.speculation:
        meta |= _speculation(output)
    if output.finish:
        meta["e2e_latency"] = seconds
    ids = output.tokens[: output.token_count]
    return {"text": output.text.decode(), "output_ids": ids, "meta_info": cast(MetaInfo, meta)}


class Accumulator:
    """Makes one sample's events cumulative. It has its own lists, since the reader may change an event."""

    def __init__(self) -> None:
        self._text = ""
        self._lists: dict[str, list[Any]] = {}

    def _extend(self, name: str, more: Any) -> list[Any]:
        so_far = self._lists.setdefault(name, [])
        so_far += more
        return so_far.copy()

    def complete(self, event: Reply) -> None:
        event["text"] = self._text = self._text + event["text"]
        event["output_ids"] = self._extend("output_ids", event["output_ids"])
        meta = cast(dict[str, Any], event["meta_info"])
        for name, value in meta.items():
            if name.endswith("_logprobs"):
                meta[name] = self._extend(name, value)
