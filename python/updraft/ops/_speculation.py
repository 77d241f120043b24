"""The kernels of speculative decoding. They run on the caller's thread."""

import ctypes
import numbers
from ctypes import POINTER, c_bool, c_float, c_size_t, c_void_p
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._library import Fallible, integer
from ..errors import InvalidArgumentError
from ._arrays import FLOATS, INDICES, Array, Tensor, address, number, switch


class TreesStruct(ctypes.Structure):
    """ud_draft_trees."""

    _fields_ = (
        ("size", c_size_t),
        ("batch_size", c_size_t),
        ("num_draft_tokens", c_size_t),
        ("num_spec_step", c_size_t),
        ("predicts_length", c_size_t),
        ("candidates", c_void_p),
        ("retrive_index", c_void_p),
        ("retrive_next_token", c_void_p),
        ("retrive_next_sibling", c_void_p),
        ("predicts", c_void_p),
        ("accept_index", c_void_p),
        ("accept_token_num", c_void_p),
    )


class SamplingStruct(ctypes.Structure):
    """ud_tree_sampling."""

    _fields_ = (
        ("size", c_size_t),
        ("vocab_size", c_size_t),
        ("uniform_samples", c_void_p),
        ("uniform_samples_for_final_sampling", c_void_p),
        ("target_probs", c_void_p),
        ("draft_probs", c_void_p),
        ("threshold_single", c_float),
        ("threshold_acc", c_float),
    )


class SpansStruct(ctypes.Structure):
    """ud_token_spans."""

    _fields_ = (
        ("size", c_size_t),
        ("pool_size", c_size_t),
        ("pool_len", c_size_t),
        ("req_to_token", c_void_p),
        ("batch_size", c_size_t),
        ("req_pool_indices", c_void_p),
        ("start_offset", c_void_p),
        ("end_offset", c_void_p),
        ("out_cache_loc_length", c_size_t),
        ("out_cache_loc", c_void_p),
        ("int64_slots", c_bool),
    )


_verify = Fallible("ud_verify_tree_greedy", c_bool, POINTER(TreesStruct), c_void_p)
_sample = Fallible(
    "ud_tree_speculative_sampling_target_only", c_bool, POINTER(TreesStruct), POINTER(SamplingStruct)
)
_top_k = Fallible("ud_top_k_renorm_prob", c_bool, c_size_t, c_size_t, c_void_p, c_void_p, c_void_p)
_top_p = Fallible("ud_top_p_renorm_prob", c_bool, c_size_t, c_size_t, c_void_p, c_void_p, c_void_p)
_assign = Fallible("ud_assign_req_to_token_pool", c_bool, POINTER(SpansStruct))
_update = Fallible("ud_cache_loc_update", c_bool, POINTER(SpansStruct))

_FLOAT32, _INT32 = ("float32",), ("int32",)


class _Trees:
    """A filled ud_draft_trees, and all the memory to which it points."""

    def __init__(
        self,
        predicts: Tensor,
        accept_index: Tensor,
        accept_token_num: Tensor,
        candidates: Tensor,
        *links: Tensor,
    ) -> None:
        self.inputs = [Array("candidates", candidates, INDICES, ("batch", "nodes"), strided=True)]
        self.shape = batch, nodes = self.inputs[0].shape
        for name, link in zip(("index", "next_token", "next_sibling"), links, strict=True):
            self.inputs.append(Array(f"retrive_{name}", link, INDICES, self.shape, strided=True))
        self.outputs = [
            Array("predicts", predicts, _INT32, ("length",), written=True),
            Array("accept_index", accept_index, _INT32, (batch, "steps"), written=True),
            Array("accept_token_num", accept_token_num, _INT32, (batch,), written=True),
        ]
        self._copies = [array.integers() for array in self.inputs]
        self.struct = TreesStruct(
            ctypes.sizeof(TreesStruct),
            batch,
            nodes,
            self.outputs[1].shape[1],
            self.outputs[0].shape[0],
            *map(address, self._copies),
            *(array.address for array in self.outputs),
        )

    def run(self, function: Fallible, argument: Any, *inputs: Array) -> None:
        for output in self.outputs:
            output.check_apart(*self.inputs, *inputs, *self.outputs)
        function(self.struct, argument)
        for output in self.outputs:
            output.mark_written()


def verify_tree_greedy(
    predicts: Tensor,
    accept_index: Tensor,
    accept_token_num: Tensor,
    candidates: Tensor,
    retrive_index: Tensor,
    retrive_next_token: Tensor,
    retrive_next_sibling: Tensor,
    target_predict: Tensor,
) -> None:
    """Follows the children that carry the target's predictions, and writes the first three arguments."""
    links = retrive_index, retrive_next_token, retrive_next_sibling
    trees = _Trees(predicts, accept_index, accept_token_num, candidates, *links)
    target = Array("target_predict", target_predict, INDICES, trees.shape, strided=True)
    tokens = target.integers()
    trees.run(_verify, address(tokens), target)


def tree_speculative_sampling_target_only(
    predicts: Tensor,
    accept_index: Tensor,
    accept_token_num: Tensor,
    candidates: Tensor,
    retrive_index: Tensor,
    retrive_next_token: Tensor,
    retrive_next_sibling: Tensor,
    uniform_samples: Tensor,
    uniform_samples_for_final_sampling: Tensor,
    target_probs: Tensor,
    draft_probs: Tensor | None,
    threshold_single: float = 1.0,
    threshold_acc: float = 1.0,
    deterministic: bool = True,
) -> None:
    """Accepts children by the target's probabilities and draws one more token. It writes the first three
    arguments, and draft_probs unless that is None. It is deterministic either way."""
    switch("deterministic", deterministic)
    links = retrive_index, retrive_next_token, retrive_next_sibling
    trees = _Trees(predicts, accept_index, accept_token_num, candidates, *links)
    samples = Array("uniform_samples", uniform_samples, _FLOAT32, trees.shape)
    last = Array(
        "uniform_samples_for_final_sampling", uniform_samples_for_final_sampling, _FLOAT32, trees.shape[:1]
    )
    target = Array("target_probs", target_probs, _FLOAT32, (*trees.shape, "vocabulary"))
    if draft_probs is not None:
        trees.outputs.append(Array("draft_probs", draft_probs, _FLOAT32, target.shape, written=True))
    sampling = SamplingStruct(
        ctypes.sizeof(SamplingStruct),
        target.shape[2],
        samples.address,
        last.address,
        target.address,
        None if draft_probs is None else trees.outputs[-1].address,
        number("threshold_single", threshold_single),
        number("threshold_acc", threshold_acc),
    )
    trees.run(_sample, sampling, samples, last, target)


def _for_each_row(name: str, given: Tensor, dtypes: tuple[str, ...], rows: int) -> Array:
    array = Array(name, given, dtypes, strided=True)
    if array.shape:
        array.check_shape((rows,))
    return array


def _renormalize(function: Fallible, probs: Array, cuts: NDArray[Any]) -> Tensor:
    cuts = np.full(probs.shape[0], cuts)
    output = probs.new(*probs.shape)
    function(*probs.shape, probs.address, address(cuts), output.address)
    return output.source


def top_k_renorm_prob(probs: Tensor, top_k: Tensor | int) -> Tensor:
    """Keeps each row's top_k likeliest tokens and their ties, or all for -1, scaled to a sum of 1."""
    rows = Array("probs", probs, _FLOAT32, ("rows", "vocabulary"))
    if isinstance(top_k, numbers.Number):
        return _renormalize(_top_k, rows, np.array(integer("top_k", top_k), np.int32))
    return _renormalize(
        _top_k, rows, _for_each_row("top_k", top_k, INDICES, rows.shape[0]).integers(np.int32)
    )


def top_p_renorm_prob(probs: Tensor, top_p: Tensor | float) -> Tensor:
    """Keeps the fewest tokens of each row whose mass reaches top_p, and scales them to a sum of 1."""
    rows = Array("probs", probs, _FLOAT32, ("rows", "vocabulary"))
    if isinstance(top_p, numbers.Number):
        return _renormalize(_top_p, rows, np.array(number("top_p", top_p), np.float32))
    cuts = _for_each_row("top_p", top_p, (*FLOATS, "float64"), rows.shape[0])
    return _renormalize(_top_p, rows, cuts.floats())


def _copy_spans(
    function: Fallible,
    requests: Array,
    pool: Array,
    start_offset: Tensor,
    end_offset: Tensor,
    out_cache_loc: Tensor,
) -> None:
    starts = Array("start_offset", start_offset, INDICES, requests.shape, strided=True)
    ends = Array("end_offset", end_offset, INDICES, requests.shape, strided=True)
    slots = Array("out_cache_loc", out_cache_loc, INDICES, ("length",), written=function is _update)
    output = slots if function is _update else pool
    output.check_apart(requests, pool, starts, ends, slots)
    copies = [array.integers() for array in (requests, starts, ends)]
    function(
        SpansStruct(
            ctypes.sizeof(SpansStruct),
            *pool.shape,
            pool.address,
            requests.shape[0],
            *map(address, copies),
            slots.shape[0],
            slots.address,
            slots.dtype == "int64",
        )
    )
    output.mark_written()


def assign_req_to_token_pool(
    req_pool_indices: Tensor,
    req_to_token: Tensor,
    start_offset: Tensor,
    end_offset: Tensor,
    out_cache_loc: Tensor,
    pool_len: int | None = None,
    bs_upper: int | None = None,
) -> None:
    """Writes out_cache_loc, span after span, to req_to_token[request, start:end] for each request.

    pool_len and bs_upper follow from the shapes, and are checked against them if they are given.
    """
    requests = Array("req_pool_indices", req_pool_indices, INDICES, ("batch",), strided=True)
    pool = Array("req_to_token", req_to_token, _INT32, ("requests", "positions"), written=True)
    if pool_len is not None and integer("pool_len", pool_len) != pool.shape[1]:
        raise InvalidArgumentError(f"pool_len is {pool_len}, but req_to_token has {pool.shape[1]} columns")
    if bs_upper is not None and integer("bs_upper", bs_upper) < requests.shape[0]:
        raise InvalidArgumentError(f"bs_upper is {bs_upper}, but there are {requests.shape[0]} requests")
    _copy_spans(_assign, requests, pool, start_offset, end_offset, out_cache_loc)


def cache_loc_update(
    req_indices: Tensor, token_pool: Tensor, start_offset: Tensor, end_offset: Tensor, out_cache_loc: Tensor
) -> Tensor:
    """Reads token_pool[request, start:end] for each request into out_cache_loc, which it returns."""
    requests = Array("req_indices", req_indices, INDICES, ("batch",), strided=True)
    pool = Array("token_pool", token_pool, _INT32, ("requests", "positions"))
    _copy_spans(_update, requests, pool, start_offset, end_offset, out_cache_loc)
    return out_cache_loc
