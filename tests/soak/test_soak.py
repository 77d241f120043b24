"""A few seconds of `make soak`, and proof that each of its checks can fail."""

import soak
from harness import SANITIZED
from serving import load_of, post, wait_until
from soak_cases import GENERATE

# In so short a run the caches are still filling. ASan keeps what is freed, and finds leaks by itself.
SLACK_KIB = (1 << 30) if SANITIZED else 16 << 10


def test_a_short_soak():
    with soak.crowd_of() as crowd:
        assert soak.soak(crowd, seconds=3, overtime=600, slack_kib=SLACK_KIB).faults == []


def test_slightly_different_arithmetic_is_noticed():
    with soak.crowd_of(flags=["--kv-cache-dtype", "bfloat16"]) as crowd:
        faults = soak.soak(crowd, seconds=0.1, overtime=600).faults
    assert any("differs from its solo answer" in fault for fault in faults[:-1])
    assert faults[-1] == "a request that fills the pool differs from its solo answer"


def test_what_never_happened_is_noticed():
    with soak.crowd_of(flags=["--max-running-requests", 1]) as crowd:
        assert "there were no replies that were retracted" in soak.soak(crowd, seconds=0.1).faults


def test_pages_and_descriptors_that_are_still_held_are_noticed():
    body = {"text": ["a"] * 1024, "sampling_params": {"max_new_tokens": 1000, "ignore_eos": True}}
    with soak.crowd_of() as crowd:
        at_rest = soak.handles(crowd.server)
        with post(crowd.server, GENERATE, body):
            wait_until(lambda: load_of(crowd.server)["num_used_tokens"])
            assert "not whole" in soak.pool_faults(crowd, patience=0)[0]
            assert "descriptors" in soak.handle_faults(crowd.server, at_rest, patience=0)[0]
        assert soak.pool_faults(crowd) == soak.handle_faults(crowd.server, at_rest) == []


def test_a_leak_is_told_from_caches_that_fill_and_from_spikes():
    filling = [40_000 + 50 * min(second, 500) + 30_000 * (second % 7 == 0) for second in range(1800)]
    assert not soak.memory_faults(filling, soak.MEMORY_SLACK_KIB)
    assert soak.memory_faults([kib + 4 * second for second, kib in enumerate(filling)], soak.MEMORY_SLACK_KIB)
