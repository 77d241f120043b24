"""SGLang's router in front of servers that have several ranks."""

from harness import serve
from rank_kit import needs_mpi
from serving import DUMMY, tiny_model
from test_sglang_clients import ask, counter, route


@needs_mpi
def test_the_router_fronts_servers_over_ranks(tokenizer_folder, tmp_path):
    model, flags = tiny_model(tmp_path, tokenizer_folder), [*DUMMY, "--enable-metrics"]
    with (
        serve(model, *flags, "--tp-size", 2) as shared,
        serve(model, *flags, "--dp-size", 2) as replicated,
        route([shared, replicated], tmp_path / "router.log") as url,
    ):
        routed = [ask(url, seed) for seed in range(4)]
        assert counter(shared, "num_requests_total") and counter(replicated, "num_requests_total")
        assert None not in routed and routed == [ask(shared.url, seed) for seed in range(4)]
