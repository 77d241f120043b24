"""The tiny models and the requests that the tests of faults share."""

import dataclasses
import json

import gguf_kit
import tiny_drafts
import tiny_models
import tiny_quantized
import tiny_vision
from image_kit import encode, exif, noise

# One thread makes the same calls on every run.
SMALL = {"threads": 1, "max-total-tokens": 1024, "max-running-requests": 4, "chunked-prefill-size": 64}

TEMPLATE = """\
{%- macro show(call) %}<tool_call>
{"name": "{{ call.name }}", "arguments": {{ call.arguments | tojson }}}
</tool_call>{% endmacro %}
{%- set seen = namespace(roles=[]) %}
{%- for tool in tools or [] %}{{ tool.function.name }}{{ tool.type | upper }}{% endfor %}
{%- for message in messages %}
{%- set seen.roles = seen.roles + [message.role] %}
{{- '<' ~ message.role ~ '>' + (message.content or '').split('</think>')[-1].strip() }}
{%- for call in message.tool_calls or [] %}{{ show(call.function) }}{% endfor %}
{%- endfor %}
{{- seen.roles | select('equalto', 'user') | map('title') | join(', ') }}<assistant>"""

SCHEMA = {
    "type": "object",
    "properties": {
        "city": {"enum": ["Paris", "Zürich"]},
        "days": {"type": "integer", "minimum": 1, "maximum": 7},
        "tags": {"type": "array", "items": {"$ref": "#/$defs/tag"}, "maxItems": 1},
    },
    "required": ["city", "days"],
    "additionalProperties": False,
    "$defs": {"tag": {"anyOf": [{"type": "string", "pattern": "^[a-c]{2}$"}, {"type": "null"}]}},
}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}]
CALL = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Paris"}'}}
MESSAGES = [
    {"role": "user", "content": "Will it rain in Paris, or will it not?"},
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "1", "content": "No."},
]
STRUCTURAL_TAG = {"structures": [{"begin": "<f>", "schema": {"const": 1}, "end": "</f>"}], "triggers": ["<f"]}
CONSTRAINTS = {
    "json_schema": json.dumps(SCHEMA),
    "regex": r"(yes|no), \d{2}[^a-z]",
    "ebnf": 'root ::= "(" item+ ")"\nitem ::= [a-c] | root',
    "structural_tag": json.dumps({"type": "structural_tag", **STRUCTURAL_TAG}),
}
IMAGES = {
    "png": encode(noise(40, 36, "RGBA")),
    "jpg": encode(noise(40, 36), "JPEG", exif=exif(6), progressive=True),
    "webp": encode(noise(40, 36), "WEBP"),
}


def flags(options):
    return [word for name, value in options.items() for word in (f"--{name}", str(value))]


def chat_model(folder, name="llama-llama3-sharded"):
    """Each of the optional files changes the answers, so one that is passed over is noticed."""
    model = tiny_models.MODELS[name]
    dataclasses.replace(model, config=model.config | {"max_position_embeddings": 512}).write(folder)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    (folder / "generation_config.json").write_text('{"eos_token_id": 0, "temperature": 0.7, "top_k": 50}')
    (folder / "tokenizer_config.json").write_text('{"chat_template": "outranked", "eos_token": "~"}')
    return folder


def _path(write):
    return lambda folder: {"model-path": write(folder)}


def _gguf(name):
    def write(folder):
        file = gguf_kit.convert(tiny_models.MODELS[name], gguf_kit.Type.Q8_0)
        file.changed(keys={"tokenizer.chat_template": TEMPLATE}).write(folder / "m.gguf")
        return folder

    return _path(write)


def _drafted(head):
    def write(folder):
        target, words = head.write_pair(folder)
        (target / "generation_config.json").write_text('{"eos_token_id": 0}')
        return {"model-path": target} | {words[i][2:]: words[i + 1] for i in (0, 2)}

    return write


def _with(write, **options):
    return lambda folder: write(folder) | {name.replace("_", "-"): value for name, value in options.items()}


def _standalone(folder):
    draft = {"speculative-algorithm": "STANDALONE", "speculative-draft-model-path": folder}
    return {"model-path": tiny_models.MODELS["llama-tied"].write(folder)} | draft


# Each writes a model into a folder, and gives the options that load it.
MODELS = {
    "dense": _path(chat_model),
    "experts": _path(tiny_models.MODELS["deepseek_v3-yarn"].write),
    "gguf": _gguf("qwen3_moe-fused-step"),
    "quantized": _path(tiny_quantized.MODELS["ct-mixed"].write),
    "ngram": _with(_path(tiny_models.MODELS["llama-tied"].write), speculative_algorithm="NGRAM"),
    "eagle3": _drafted(tiny_drafts.HEADS["eagle3-angelslim-stale"]),
    "qwen3_vl": _path(tiny_vision.MODELS["qwen3_vl"].write),
}
MORE_MODELS = {
    "deepseek_ocr": _with(_path(tiny_vision.MODELS["deepseek_ocr"].write), image_mode="tiny"),
    "standalone": _standalone,
    "eagle": _drafted(tiny_drafts.HEADS["eagle-speculators"]),
    **{f"gguf-{name}": _gguf(name) for name in ["deepseek_v3-yarn", "llama-llama3-sharded", "gpt_oss-sinks"]},
    "dummy": _with(_path(tiny_models.MODELS["granitemoe-tied"].write), load_format="dummy"),
    "quantized-at-load": _with(_path(tiny_models.MODELS["gpt_oss-sinks"].write), quantization="mxfp8"),
    **{name: _path(tiny_models.MODELS[name].write) for name in ["qwen2_moe-shared", "mixtral-fused-window"]},
    **{
        name: _path(tiny_quantized.MODELS[name].write)
        for name in ["modelslim-w4a8", "fp8-fused", "gpt-oss-mxfp4", "awq", "gptq-act-order"]
    },
}
