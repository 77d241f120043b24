"""Records the logits that others' code gives for the heads of tiny_drafts.py, in tests/reference/.

    pip install -r tools/requirements.txt
    pip install specforge==0.2.0 speculators==0.9.0
    git clone https://github.com/SafeAILab/EAGLE
    python tools/make_draft_references.py EAGLE

Targets run in transformers. Heads run as they are trained: a chain grows from every position at once, and is
fed the prompt's next tokens. The last positions' chains are recorded; see tests/tools/draft_logits.c.
"""

import argparse
import importlib
import importlib.metadata
import json
import os
import pathlib
import sys
import tempfile
from typing import Any

import torch
import transformers
from tiny_drafts import DESIGNS, HEADS, TAP_KEY, TinyDraft

REFERENCE = pathlib.Path(__file__).resolve().parents[1] / "tests" / "reference" / "tiny_drafts.json"
STEPS, CHAINS, LOGITS = 3, 2, 24


class Pair:
    """A head's tensors, and its target after a run over all but the prompt's last tokens."""

    def __init__(self, head: TinyDraft, folder: pathlib.Path) -> None:
        self.head, self.design = head, DESIGNS[head.name]
        self.tokens = torch.tensor([head.prompt()])
        self.length = self.tokens.shape[1] - STEPS
        self.target = transformers.AutoModelForCausalLM.from_pretrained(
            head.target.write(folder), dtype=torch.float32, experts_implementation="eager"
        )
        self.entering: list[Any] = []
        self.leaving: list[Any] = []
        decoder = self.target.model
        for module in [*decoder.layers, decoder.norm]:
            module.register_forward_pre_hook(lambda _, inputs: self.entering.append(inputs[0]))
        for module in decoder.layers:
            module.register_forward_hook(lambda _, inputs, output: self.leaving.append(output))
        self.final = decoder(self.tokens[:, : self.length]).last_hidden_state
        self.tensors = {
            "embed_tokens.weight": decoder.embed_tokens.weight,
            "lm_head.weight": self.target.lm_head.weight,
        } | {name: torch.tensor(values) for name, values in head.stored_tensors().items()}
        self.logit_count = len(self.tensors["lm_head.weight"])

    def fed(self, step: int) -> Any:
        return self.tokens[:, 1 + step : 1 + step + self.length]

    def usual_taps(self) -> list[int]:
        count = len(self.leaving)
        return sorted([2, count // 2, count - 3])

    def load(self, model: Any, renamed: dict[str, str]) -> None:
        """Every parameter must be found, and every tensor used."""
        tensors = {}
        for name, values in self.tensors.items():
            start = next((start for start in renamed if name.startswith(start)), "")
            tensors[renamed.get(start, "") + name.removeprefix(start)] = values
        missing, unused = model.float().eval().load_state_dict(tensors, strict=False)
        if any(name not in ("d2t", "t2d") and not name.startswith("verifier") for name in missing + unused):
            raise SystemExit(f"{self.head.name} lacks {missing}, and has no use for {unused}")


def run_specforge(pair: Pair) -> list[Any]:
    drafts = importlib.import_module("specforge.modeling.draft.llama3_eagle")
    config = transformers.LlamaConfig(
        **pair.design.block,
        draft_vocab_size=pair.logit_count,
        target_hidden_size=pair.final.shape[-1],
        fc_norm=pair.head.config.get("fc_norm", False),
    )
    model = drafts.LlamaForCausalLMEagle3(config)
    pair.load(model, {"layers.0.": "midlayer."})
    ids = pair.head.config.get("eagle_config", {}).get(TAP_KEY)
    taps = [pair.leaving[i] for i in ids] if ids else [pair.entering[i] for i in pair.usual_taps()]
    hidden = model.project_hidden_states(torch.cat(taps, -1))
    causal = torch.full((pair.length, pair.length), -torch.inf).triu(1)[None, None]
    cache: list[list[Any]] = [[], []]
    logits = []
    for step in range(STEPS):
        embedded = model.embed_input_ids(pair.fed(step))
        hidden = model.backbone(embedded, hidden, cache, causal, torch.arange(pair.length)[None])
        logits.append(model.compute_logits(hidden)[0, -CHAINS:])
    return logits


def run_speculators(pair: Pair) -> list[Any]:
    eagle3 = importlib.import_module("speculators.models.eagle3")
    keys = {key: value for key, value in pair.head.config.items() if key != "torch_dtype"}
    config = eagle3.Eagle3SpeculatorConfig(**keys)
    config.transformer_layer_config._attn_implementation = "eager"
    model = eagle3.Eagle3DraftModel(config)
    pair.load(model, {})
    logits: list[Any] = []
    model.lm_head.register_forward_hook(
        lambda _, inputs, output: logits.append(output[0, : pair.length][-CHAINS:])
    )

    # It shifts the tokens itself, so it takes them all, with rows to match that no earlier row sees.
    taps = torch.cat([pair.entering[i] for i in config.eagle_aux_hidden_state_layer_ids], -1)
    tokens = pair.tokens[:, 1:]
    model(torch.cat([taps, taps[:, : STEPS - 1]], 1), tokens, torch.zeros_like(tokens), ttt_steps=STEPS)
    return logits


def run_eagle(pair: Pair) -> list[Any]:
    """It runs a chain at a time, from the start."""
    networks = importlib.import_module("eagle.model.cnets1")
    config = networks.EConfig(**pair.design.block)
    config.rope_scaling = None
    config.rope_theta = pair.design.block["rope_theta"]
    model = networks.Model(config, bias="bias" in pair.design.extras)
    lm_head = pair.tensors.pop("lm_head.weight")
    pair.load(model, {"transformer.": "layers.0.", "fusion_fc.": "fc."})
    chains = []
    for length in range(pair.length - CHAINS + 1, pair.length + 1):
        features = pair.final[:, :length]
        for _ in range(STEPS):
            output = model(features, pair.tokens[:, 1 : 1 + features.shape[1]])
            features = torch.cat([features, output[:, -1:]], 1)
        chains.append(features[0, length:] @ lm_head.T)
    return list(torch.stack(chains, 1))


def record(head: TinyDraft, folder: pathlib.Path) -> dict[str, Any]:
    speculators = "speculators_model_type" in head.config
    run = run_eagle if head.algorithm == "EAGLE" else run_speculators if speculators else run_specforge
    logits = torch.stack(run(Pair(head, folder)))
    columns = torch.linspace(0, logits.shape[-1] - 1, LOGITS).long()
    return {
        "fingerprint": head.fingerprint(),
        "run": run.__name__.removeprefix("run_"),
        "columns": columns.tolist(),
        "logits": logits[..., columns].double().round(decimals=5).tolist(),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=f"Writes tests/reference/{REFERENCE.name}.")
    parser.add_argument("eagle", metavar="EAGLE", help="a checkout of SafeAILab/EAGLE")
    sys.path.append(parser.parse_args().eagle)
    os.environ["TORCHDYNAMO_DISABLE"] = "1"
    packages = ("specforge", "speculators", "transformers", "torch")
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in packages)
    entries: dict[str, Any] = {"made_with": f"tools/make_draft_references.py, SafeAILab/EAGLE, {versions}"}
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        entries |= {name: record(head, pathlib.Path(scratch, name)) for name, head in HEADS.items()}
    lines = [
        f"{json.dumps(key)}: {json.dumps(value, separators=(',', ':'))}" for key, value in entries.items()
    ]
    REFERENCE.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
