"""Updraft's CPU kernels on NumPy arrays and PyTorch tensors, under SGLang's names. See docs/ops.md."""

from ._compute import configure
from ._experts import PackedExperts, fused_experts, pack_experts
from ._qkv import split_qkv_rmsnorm_rope
from ._register import register_sglang_ops
from ._speculation import (
    assign_req_to_token_pool,
    cache_loc_update,
    top_k_renorm_prob,
    top_p_renorm_prob,
    tree_speculative_sampling_target_only,
    verify_tree_greedy,
)
from ._weights import MoeRunnerConfig

__all__ = [
    "MoeRunnerConfig",
    "PackedExperts",
    "assign_req_to_token_pool",
    "cache_loc_update",
    "configure",
    "fused_experts",
    "pack_experts",
    "register_sglang_ops",
    "split_qkv_rmsnorm_rope",
    "top_k_renorm_prob",
    "top_p_renorm_prob",
    "tree_speculative_sampling_target_only",
    "verify_tree_greedy",
]
