"""The inputs that fuzzing starts from. They are made by the tools and from the cases of the other tests, and
each is accepted, unless its name starts with "bad-".

A target's seeds map a name to the parts of an input.
"""

import base64
import dataclasses
import io
import itertools
import json
import pathlib
import re
import tempfile

import gguf
import gguf_kit
import numpy
import reply_kit
import schema_cases
import test_chat_template
import test_gguf_files
import test_grammar_languages
import test_jinja
import test_no_repeat
import test_reply_parser
import test_structural_tag
import tiny_drafts
import tiny_models
import tiny_pickle
import tiny_quantized
import tiny_vision
import tokenizer_kit
from PIL import Image

CORPUS = pathlib.Path(__file__).parent / "corpus"
TEXT = "<s>The cat's  12345 é世界\n\n<|end|> a\u0301 😀 <think>"
WORDS = ["ab", "the", "true", '":', '",', '"}', "é", "世界", "12", "\n\n", "<tool_call>", "</think>"]
PIECES = "<unk> <s> </s> <0x0A> <0xC3> <0xA9> ▁ Ġ Ċ Ã © T h e c a t s 1 2 he The at ▁c Ġc ▁cat 12"
MESSAGES = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": [{"type": "text", "text": "Hi é"}]},
]


def encode(parts):
    """A part is bytes, text, or a value to write as JSON."""
    encoded = b""
    for name, body in parts.items():
        text = body if isinstance(body, bytes | str) else json.dumps(body, ensure_ascii=False)
        encoded += f"-- {name} --\n".encode() + (text if isinstance(text, bytes) else text.encode()) + b"\n"
    return encoded


def write_model(folder):
    """The configs of a small vision model. Its tokens are the bytes, some special ones and some words."""
    model = tiny_vision.MODELS["qwen3_vl"]
    model.write_configs(folder)
    tokenizer = model.tokenizer()
    first = len(tokenizer["added_tokens"]) + 256
    spelling = {byte: letter for letter, byte in tokenizer["model"]["vocab"].items()}
    tokenizer["model"]["vocab"] |= {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    for id, word in enumerate(WORDS, first):
        tokenizer["model"]["vocab"]["".join(spelling[byte] for byte in word.encode())] = id
    tokenizer["model"]["ignore_merges"] = True

    config = json.loads(json.dumps(model.config))
    sizes = {"hidden_size": 8, "intermediate_size": 8}
    config["text_config"] |= sizes | {"vocab_size": first + len(WORDS) + 3, "max_position_embeddings": 1024}
    config["text_config"] |= {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}
    config["vision_config"] |= sizes | {"depth": 1, "out_hidden_size": 8, "deepstack_visual_indexes": []}
    files = {"tokenizer.json": tokenizer, "config.json": config}
    for name, processor in model.files.items():
        files[name] = processor | {"size": {"shortest_edge": 1024, "longest_edge": 8192}}
    for name, contents in files.items():
        (folder / name).write_text(json.dumps(contents))
    return folder


def shallow(model, layers=1):
    """Each tensor takes time, and a second layer has nothing new."""
    config = model.config | {"num_hidden_layers": layers + model.config.get("first_k_dense_replace", 0)}
    for key in ("layer_types", "mlp_only_layers"):
        config.pop(key, None)
    return dataclasses.replace(model, config=config)


def config_seeds():
    seeds = {name: {"config.json": model.config} for name, model in tiny_models.MODELS.items()}
    for name, model in tiny_models.OVERRIDDEN.items():
        seeds[name] = {"config.json": model.config, "overrides": model.overrides}
    for name, model in tiny_vision.MODELS.items():
        seeds[name] = {"config.json": model.config} | model.files
    files = tiny_vision.MODELS["qwen3_vl"].files
    seeds["one-processor-file"] = {
        "config.json": tiny_vision.MODELS["qwen3_vl"].config,
        "processor_config.json": {
            "image_processor": files["preprocessor_config.json"],
            "video_processor": files["video_preprocessor_config.json"],
        },
    }
    generation = {"eos_token_id": [1, 2], "temperature": 0.6, "top_k": 20, "top_p": 0.9, "min_p": 0.1}
    return seeds | {"generation": seeds["llama-tied"] | {"generation_config.json": generation}}


def described(name, dtype, array):
    """An entry of the part "tensors". Only indices, shapes and zeros need their own values."""
    if not array.any():
        return [dtype, array.shape, [0]]
    counts = name.endswith(("g_idx", "weight_shape", "d2t", "t2d"))
    return [dtype, array.shape, *([array.astype(int).ravel().tolist()] if counts else [])]


def head_parts(head):
    return {"config.json": head.config, "target.json": head.target.config | {"eagle3": "3" in head.algorithm}}


def safetensors_seeds():
    tensors = list(tiny_models.MODELS["llama-tied"].tensors().items())
    a, b = ({name: values[:2]} for name, values in tensors if "0.input_l" in name or "model.norm" in name)
    seeds = {
        "file": {"model.safetensors": tiny_models.encode_safetensors(a | b, "bfloat16")},
        "shards": {
            "model.safetensors.index.json": {"weight_map": {"a": "a.safetensors", "b": "b.safetensors"}},
            "a.safetensors": tiny_models.encode_safetensors(a, "float16"),
            "b.safetensors": tiny_models.encode_safetensors(b, "float32"),
        },
        "ranks": {"tensors": {"a": ["F32", []], "b": ["U8", [0, 3]], "c": ["I64", [1, 2, 1, 1, 1, 1, 2]]}},
    }
    for name, model in tiny_quantized.MODELS.items():
        model = dataclasses.replace(model, base=shallow(model.base))
        tensors = {key: described(key, *stored) for key, stored in model.tensors().items()}
        files = {
            re.sub("(?<=description)_.*", ".json", model.config_file): model.description(),
            "config.json": model.config,
        }
        seeds[name] = files | {"tensors": tensors, "data": "<"}
    for name, head in tiny_drafts.HEADS.items():
        types = {"float32": "BF16", "int64": "I64", "int32": "I32", "bool": "BOOL"}
        tensors = {
            key: described(key, types[array.dtype.name], array) for key, array in head.tensors().items()
        }
        seeds[name] = head_parts(head) | {"tensors": tensors, "data": "<"}
    return seeds


def pickle_seeds():
    storage = tiny_pickle.Storage("Half", 8, bytes(16))
    state = {
        "a.weight": tiny_pickle.View(storage, (2, 3), 1),
        "a.bias": tiny_pickle.View(storage, (2,), parameter=True),
        "b": tiny_pickle.View(tiny_pickle.Storage("Long", 1, bytes(8)), ()),
    }
    files = {f"protocol-{protocol}": tiny_pickle.encode_archive(state, protocol) for protocol in (2, 4, 5)}
    files["legacy"] = tiny_pickle.encode_legacy(state)
    return {name: {"pytorch_model.bin": file} for name, file in files.items()}


def small_vocabulary(description):
    """In place of the trained one, which would take most of each run to load."""
    model = description["model"]
    merges = [["h", "e"], ["T", "he"], ["a", "t"], ["▁", "c"], ["Ġ", "c"], ["▁c", "at"], ["1", "2"]]
    model["merges"] = list(map(" ".join, merges)) if isinstance(model["merges"][0], str) else merges
    model["vocab"] = {piece: id for id, piece in enumerate(PIECES.split())}
    return json.loads(json.dumps(description).replace("[1500]", "[1]"))


def with_other_steps():
    """Those that no family has."""
    kit, metaspace = tokenizer_kit, tokenizer_kit.metaspace("first", True)
    strip = {"type": "Strip", "strip_left": True, "strip_right": True}
    punctuation = {"type": "Punctuation", "behavior": "Contiguous"}
    return kit.piece_bpe(
        normalizer=kit.sequence("normalizers", strip, {"type": "Lowercase"}, {"type": "NFKD"}),
        pre_tokenizer=kit.sequence("pretokenizers", punctuation, metaspace),
        decoder=kit.sequence("decoders", kit.strip("e", 1, 1), metaspace),
    )


def tokenizer_seeds():
    seeds = {
        name: {"tokenizer.json": small_vocabulary(family()), "text": TEXT}
        for name, family in tokenizer_kit.FAMILIES.items()
    }
    seeds["other-steps"] = {"tokenizer.json": small_vocabulary(with_other_steps()), "text": f" {TEXT}. "}
    seeds["end-token"] = seeds["mistral"] | {"tokenizer_config.json": {"eos_token": {"content": "</s>"}}}
    seeds["stop"] = {"text": "the abab abc 世界", "stop": "abc"}
    seeds["stop-regex"] = {
        "text": "the abab abc 世界 12",
        "stop": "界",
        "stop_regex": r"(?<=a)b+\s[a-c]{3}|\d$",
    }
    return seeds


def gguf_parts(file):
    """The header, and how many bytes of weights follow it."""
    with tempfile.TemporaryDirectory() as folder:
        whole = file.write(pathlib.Path(folder, "model.gguf")).read_bytes()
    padding = sum(-(-data.nbytes // 32) * 32 for data, _ in file.tensors.values())
    return {"model.gguf": whole[:-padding], "padding": padding}


def small_gguf(name, kind=None, byte_level=False, **config):
    model = shallow(tiny_models.MODELS[name])
    vocabulary = small_vocabulary(tokenizer_kit.FAMILIES["llama3" if byte_level else "mistral"]())
    keys = gguf_kit.tokenizer_keys(vocabulary, "llama-bpe" if byte_level else None, 32)
    keys |= {"tokenizer.ggml.eos_token_id": 2, "tokenizer.ggml.bos_token_id": 1}
    model = dataclasses.replace(model, config=model.config | {"vocab_size": 32} | config)
    return gguf_kit.convert(model, kind).changed({"tokenizer.ggml.merges": None} | keys)


def with_block_types(file, kinds):
    """Each matrix that is 256 wide gets the next of them."""
    wide = [(name, len(data)) for name, (data, _) in file.tensors.items() if data.shape[1:] == (256,)]
    tensors = {}
    for (name, rows), kind in zip(wide, itertools.cycle(kinds)):
        size, block_bytes = gguf.GGML_QUANT_SIZES[kind]
        tensors[name] = numpy.zeros((rows, 256 // size * block_bytes), numpy.uint8), kind
    return file.changed(tensors=tensors)


def gguf_seeds():
    chosen = {
        "llama-llama3-sharded": gguf_kit.Type.Q4_0,
        "qwen2-yarn": None,
        "qwen3-tied": gguf_kit.Type.Q8_0,
        "granitemoe-tied": None,
        "qwen2_moe-shared": None,
        "gpt_oss-sinks": None,
        "deepseek_v2-lite-yarn": None,
        "deepseek_v3-yarn": None,
    }
    files = {name: small_gguf(name, kind, index % 2) for index, (name, kind) in enumerate(chosen.items())}
    for name in list(chosen)[:2]:
        files[name] = files[name].changed({"tokenizer.chat_template": "{{ bos_token }}{{ messages }}"})

    wide = small_gguf("llama-tied", gguf_kit.Type.F16, hidden_size=256, head_dim=2, intermediate_size=4)
    kinds = list(test_gguf_files.SCALES)
    for first in range(0, len(kinds), 5):
        files[f"block-types-{first}"] = with_block_types(wide, kinds[first : first + 5])
    seeds = {name: gguf_parts(file) for name, file in files.items()}

    # The unknown token is padding, and not UTF-8.
    keys = gguf_kit.tokenizer_keys(small_vocabulary(tokenizer_kit.piece_bpe()), None, 32)
    keys |= {"tokenizer.ggml.unknown_token_id": 31, "tokenizer.ggml.merges": None}
    bad = gguf_parts(files["deepseek_v3-yarn"].changed(keys))
    bad["model.gguf"] = bad["model.gguf"].replace(b"[PAD31]", b"[\xffAD31]")
    return seeds | {"bad-unknown-token": bad}


def jinja_seeds():
    sources = test_jinja.STATEMENTS.replace("\n    ", "").strip().splitlines()
    for name in ("OPERATIONS", "ACCESSES", "FILTERS", "TESTS_AND_METHODS", "FORMATS"):
        lines = getattr(test_jinja, name).strip().splitlines()
        sources += ["".join(test_jinja.printed(line)) for line in lines]
    seeds = {
        f"template-{index}": {"template": source, "variables": test_jinja.VARIABLES}
        for index, source in enumerate(sources)
    }
    chat = {"messages": MESSAGES, "tools": test_chat_template.TOOLS[:1], "bos_token": "<s>"}
    templates = [{"name": "default", "template": tiny_vision.QWEN_TEMPLATE}]
    return seeds | {
        "chat": {"template": test_chat_template.FULL_TEMPLATE, "variables": chat},
        "config": {
            "tokenizer_config.json": {"chat_template": templates, "bos_token": {"content": "<s>"}},
            "special_tokens_map.json": {"eos_token": "</s>"},
            "variables": {"messages": MESSAGES, "continue_final_message": True},
        },
    }


def grammar_seeds():
    seeds = {
        f"regex-{index}": {"regex": pattern, "text": "ab"}
        for index, pattern in enumerate(test_grammar_languages.PATTERNS)
    }
    for name, case in (schema_cases.KEYWORDS | schema_cases.FORMATS | schema_cases.ZOD).items():
        example = case.valid[0]
        text = example if isinstance(example, schema_cases.Raw) else json.dumps(example)
        seeds[f"schema-{name}"] = {"schema": json.dumps(case.schema), "text": text}
    seeds["schema-nullable"] = {"schema": {"type": "string", "nullable": True}, "text": "null"}
    structure = {"begin": "<f>", "schema": {"type": "integer"}, "end": "</f>"}
    seeds["tag-structures"] = {
        "structural_tag": {"type": "structural_tag", "structures": [structure], "triggers": ["<f"]},
        "text": "a<f>1</f>",
    }
    for name, (form, matches, *_) in test_structural_tag.FORMATS.items():
        seeds[f"tag-{name}"] = {
            "structural_tag": {"type": "structural_tag", "format": form},
            "text": matches[-1],
        }
    return seeds


def reply_seeds():
    thoughts = {
        "qwen3": "<think>\nWell é.\n</think>\n\n",
        "gpt-oss": "<|channel|>analysis<|message|>Well.<|end|><|start|>assistant",
        "granite": "<think>Well.</think><response>Yes.</response>",
        "granite3.2": "Here is my thought process: Well. Here is my response: ",
        "mistral": "[THINK]Well.[/THINK]",
        "kimi": "◁think▷Well.◁/think▷",
        "deepseek-r1": "Well.</think>",
    }
    calls = [test_reply_parser.WEATHER, ("fs.write-file", {"tags": ["}", {"a": 1.5}], "force": True})]
    seeds = {}
    for index, (name, (parser, write)) in enumerate(reply_kit.FORMS.items()):
        thinker = parser if parser in thoughts else list(thoughts)[index % len(thoughts)]
        syntax = {"calls": parser, "thoughts": thinker, "start": 0, "keeps_thoughts": False}
        tools = [{"function": tool["function"] | {"description": ""}} for tool in test_reply_parser.TOOLS]
        seeds[name] = {
            "syntax": syntax | {"tools": tools},
            "text": thoughts[thinker] + write(calls) + "\nDone.",
        }
    return seeds


def picture(kind):
    file, exif = io.BytesIO(), Image.Exif()
    exif[0x0112] = 6  # on its side
    Image.new("RGB", (3, 2), "teal").save(file, kind, exif=exif)
    return f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"


def request_seeds():
    """The others are in corpus/."""

    def chat(part):
        return {"/v1/chat/completions": {"messages": [{"role": "user", "content": [part]}], "max_tokens": 1}}

    seeds = {
        kind: chat({"type": "image_url", "image_url": {"url": picture(kind)}})
        for kind in ("png", "jpeg", "webp")
    }
    seeds["video"] = chat({"type": "video", "video": [picture("png")] * 2, "fps": 2})
    banning = {"max_new_tokens": 3, "custom_params": {"ngram_size": 2, "window_size": 9}}
    seeds["logit-processor"] = {
        "/generate": {
            "text": "a",
            "custom_logit_processor": test_no_repeat.processor(),
            "sampling_params": banning,
        }
    }
    body = {"text": ["<|image_pad|>"] * 2, "image_data": [picture("png"), [picture("webp")]]}
    return seeds | {"batch": {"/generate": body | {"sampling_params": {"max_new_tokens": 1}}}}


SEEDS = {
    "config": config_seeds,
    "flags": dict,
    "gguf": gguf_seeds,
    "grammar": grammar_seeds,
    "jinja": jinja_seeds,
    "pickle": pickle_seeds,
    "reply": reply_seeds,
    "request": request_seeds,
    "safetensors": safetensors_seeds,
    "tokenizer": tokenizer_seeds,
}


def write_seeds(target, folder):
    folder.mkdir(parents=True, exist_ok=True)
    for name, parts in SEEDS[target]().items():
        (folder / name.replace("/", "-")).write_bytes(encode(parts))
    return folder
