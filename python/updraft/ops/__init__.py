"""Updraft's CPU kernels on NumPy arrays and PyTorch tensors, under SGLang's names. See docs/ops.md."""

from ._speculation import (
    assign_req_to_token_pool,
    cache_loc_update,
    top_k_renorm_prob,
    top_p_renorm_prob,
    tree_speculative_sampling_target_only,
    verify_tree_greedy,
)

__all__ = [
    "assign_req_to_token_pool",
    "cache_loc_update",
    "top_k_renorm_prob",
    "top_p_renorm_prob",
    "tree_speculative_sampling_target_only",
    "verify_tree_greedy",
]
