"""Tiny random DeepSeek-OCR and Qwen3-VL models, rebuilt from their names.

    python tools/tiny_vision.py FOLDER [NAME ...]

Tensors have the published names and layouts. The tokenizer is tiny_models' byte-level one, with each family's
special tokens after the bytes. The names that end in "-full" are the published sizes, and are gigabytes.
"""

import argparse
import dataclasses
import hashlib
import json
import math
import pathlib
from typing import Any

import numpy as np
import tiny_shapes
from numpy.typing import NDArray
from tiny_models import STORED_TYPES, byte_tokenizer, encode_values, random_words
from tiny_safetensors import encode_header
from tiny_shapes import Config, Shapes

QWEN_TOKENS = [
    "<|im_end|>",
    "<|im_start|>",
    "<|vision_start|>",
    "<|vision_end|>",
    "<|image_pad|>",
    "<|video_pad|>",
]
OCR_TOKENS = ["<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>", "<image>", "<td>", "</td>", "<|grounding|>"]
FIRST_SPECIAL = 256
REPEATED_VALUES = 1 << 20  # a larger tensor repeats about this many

QWEN_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{% if part.type in ('image', 'image_url') %}<|vision_start|><|image_pad|><|vision_end|>"
    "{% elif part.type in ('video', 'video_url') %}<|vision_start|><|video_pad|><|vision_end|>"
    "{% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def _module(name: str, *shape: int) -> Shapes:
    return {f"{name}.weight": shape, f"{name}.bias": shape[:1]}


def _block(prefix: str, names: str, width: int, inner: int) -> Shapes:
    sizes = [(width,), (3 * width, width), (width, width), (width,), (inner, width), (width, inner)]
    return {
        key: shape
        for name, size in zip(names.split(), sizes, strict=True)
        for key, shape in _module(f"{prefix}.{name}", *size).items()
    }


def _qwen_shapes(config: Config) -> Shapes:
    text, vision = config["text_config"], config["vision_config"]
    width, patch = vision["hidden_size"], vision["patch_size"]
    joined = width * vision["spatial_merge_size"] ** 2
    shapes = _module("patch_embed.proj", width, 3, vision["temporal_patch_size"], patch, patch)
    shapes["pos_embed.weight"] = (vision["num_position_embeddings"], width)
    for i in range(vision["depth"]):
        names = "norm1 attn.qkv attn.proj norm2 mlp.linear_fc1 mlp.linear_fc2"
        shapes |= _block(f"blocks.{i}", names, width, vision["intermediate_size"])
    for name in [
        "merger",
        *(f"deepstack_merger_list.{i}" for i in range(len(vision["deepstack_visual_indexes"]))),
    ]:
        shapes |= _module(f"{name}.norm", width if name == "merger" else joined)
        shapes |= _module(f"{name}.linear_fc1", joined, joined)
        shapes |= _module(f"{name}.linear_fc2", text["hidden_size"], joined)
    shapes = {f"model.visual.{name}": shape for name, shape in shapes.items()}

    family = "qwen3_moe" if "num_experts" in text else "qwen3"
    decoder = text | {"model_type": family, "tie_word_embeddings": config["tie_word_embeddings"]}
    for name, shape in tiny_shapes.model_shapes(decoder, tiny_shapes.FUSED).items():
        transposed = (shape[0], shape[2], shape[1]) if len(shape) == 3 else shape
        shapes[name.replace("model.", "model.language_model.", 1)] = transposed
    return shapes


def _ocr_shapes(config: Config) -> Shapes:
    sam, clip = (config["vision_config"]["width"][key] for key in ("sam_vit_b", "clip-l-14-224"))
    width, side, (middle, last) = (
        sam["width"],
        config["vision_config"]["image_size"] // 16,
        sam["downsample_channels"],
    )
    neck, hidden = middle // 2, config["hidden_size"]
    shapes = _module("sam_model.patch_embed.proj", width, 3, 16, 16) | {
        "sam_model.pos_embed": (1, side, side, width)
    }
    for i in range(sam["layers"]):
        shapes |= _block(
            f"sam_model.blocks.{i}", "norm1 attn.qkv attn.proj norm2 mlp.lin1 mlp.lin2", width, 4 * width
        )
        offsets = 2 * (side if i in sam["global_attn_indexes"] else 14) - 1
        shapes |= {
            f"sam_model.blocks.{i}.attn.rel_pos_{axis}": (offsets, width // sam["heads"]) for axis in "hw"
        }
    shapes |= _module("sam_model.neck.1", neck) | _module("sam_model.neck.3", neck)
    shapes |= {
        "sam_model.neck.0.weight": (neck, width, 1, 1),
        "sam_model.neck.2.weight": (neck, neck, 3, 3),
        "sam_model.net_2.weight": (middle, neck, 3, 3),
        "sam_model.net_3.weight": (last, middle, 3, 3),
        "vision_model.embeddings.class_embedding": (last,),
        "vision_model.embeddings.patch_embedding.weight": (last, 3, clip["patch_size"], clip["patch_size"]),
        "vision_model.embeddings.position_embedding.weight": (
            (clip["image_size"] // clip["patch_size"]) ** 2 + 1,
            last,
        ),
        "image_newline": (hidden,),
        "view_seperator": (hidden,),
    }
    shapes |= _module("vision_model.pre_layrnorm", last) | _module("projector.layers", hidden, 2 * last)
    for i in range(clip["layers"]):
        names = "layer_norm1 self_attn.qkv_proj self_attn.out_proj layer_norm2 mlp.fc1 mlp.fc2"
        shapes |= _block(f"vision_model.transformer.layers.{i}", names, last, 4 * last)
    decoder = tiny_shapes.model_shapes(config | {"model_type": "deepseek_v2"}, tiny_shapes.SEPARATE)
    return {f"model.{name}": shape for name, shape in shapes.items()} | decoder


@dataclasses.dataclass(frozen=True)
class VisionModel:
    name: str
    config: Config
    files: dict[str, Config]  # the processor's

    @property
    def reads_documents(self) -> bool:
        return "language_config" in self.config

    @property
    def decoder(self) -> Config:
        return dict(self.config.get("text_config") or self.config["language_config"])

    @property
    def dtype(self) -> str:
        return str(self.decoder.get("dtype") or self.decoder["torch_dtype"])

    def shapes(self) -> Shapes:
        return (_ocr_shapes if self.reads_documents else _qwen_shapes)(self.config)

    def tensor(self, name: str, shape: tuple[int, ...]) -> NDArray[np.float32]:
        """Scaled as in tiny_models, with positions and attention so strong that a fault shows."""
        count = math.prod(shape)
        words = random_words(f"{self.name}/{name}", min(count, REPEATED_VALUES + 1))
        uniform: NDArray[Any] = ((words + 0.5) / 2**31 - 1).astype(np.float32)
        if name.endswith("bias"):
            uniform /= 4
        elif len(shape) == 1 and name.endswith("weight"):
            uniform = 1 + uniform / 2
        elif len(shape) > 1 and not any(
            word in name for word in ("pos_embed", "position_emb", "embed_tokens")
        ):
            fan_in = shape[1] if len(shape) < 4 else math.prod(shape[1:])
            gain = 3 if name.endswith(".gate.weight") else 1.5 if "qkv" in name else 1
            uniform *= gain * math.sqrt(3 / fan_in)
        elif "embed_tokens" in name and self.config.get("tie_word_embeddings"):
            uniform *= math.sqrt(3 / shape[1])
        return np.resize(uniform, shape)

    def tokenizer(self) -> Config:
        texts = OCR_TOKENS if self.reads_documents else QWEN_TOKENS
        flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
        added = [
            {"id": FIRST_SPECIAL + i, "content": text, "special": "td>" not in text} | flags
            for i, text in enumerate(texts)
        ]
        tokenizer = byte_tokenizer() | {"added_tokens": added}
        if self.reads_documents:
            start, sequence = (
                {"SpecialToken": {"id": texts[0], "type_id": 0}},
                {"Sequence": {"id": "A", "type_id": 0}},
            )
            tokenizer["post_processor"] = {
                "type": "TemplateProcessing",
                "single": [start, sequence],
                "pair": [start, sequence, {"Sequence": {"id": "B", "type_id": 0}}],
                "special_tokens": {texts[0]: {"id": texts[0], "ids": [FIRST_SPECIAL], "tokens": texts[:1]}},
            }
        return tokenizer

    def fingerprint(self) -> str:
        """Changes whenever the model does, and with it the right answer."""
        digest = hashlib.sha256(json.dumps([self.config, self.files], sort_keys=True).encode())
        for name, shape in self.shapes().items():
            digest.update(encode_values(self.tensor(name, shape), self.dtype))
        return digest.hexdigest()[:16]

    def write_configs(self, folder: pathlib.Path) -> pathlib.Path:
        """All that --load-format dummy needs."""
        words = (
            {"bos_token": OCR_TOKENS[0], "eos_token": OCR_TOKENS[1]}
            if self.reads_documents
            else {"eos_token": QWEN_TOKENS[0], "chat_template": QWEN_TEMPLATE}
        )
        files = {
            "config.json": self.config,
            "tokenizer.json": self.tokenizer(),
            "tokenizer_config.json": words,
        }
        folder.mkdir(parents=True, exist_ok=True)
        for name, contents in (files | self.files).items():
            (folder / name).write_text(json.dumps(contents, indent=2) + "\n")
        return folder

    def write(self, folder: pathlib.Path, hollow: bool = False) -> pathlib.Path:
        """Writes a complete model, a tensor at a time. A hollow one is all zeros, and takes no disk."""
        self.write_configs(folder)
        kind, width = STORED_TYPES[self.dtype], 4 if self.dtype == "float32" else 2
        sizes = {name: (kind, shape, math.prod(shape) * width) for name, shape in self.shapes().items()}
        with (folder / "model.safetensors").open("wb") as file:
            file.write(encode_header(sizes, metadata=True))
            file.truncate(file.tell() + sum(size for _, _, size in sizes.values()))
            for name, shape in ({} if hollow else self.shapes()).items():
                file.write(encode_values(self.tensor(name, shape), self.dtype))
        return folder


def _qwen(
    name: str, tied: bool, text: Config, vision: Config, pixels: tuple[int, int, int, int]
) -> VisionModel:
    family, words = ("qwen3_vl_moe", "Qwen3VLMoe") if "num_experts" in text else ("qwen3_vl", "Qwen3VL")
    shape = {"patch_size": 16, "temporal_patch_size": 2}
    config = {
        "architectures": [f"{words}ForConditionalGeneration"],
        "model_type": family,
        "tie_word_embeddings": tied,
        "text_config": {
            "model_type": f"{family}_text",
            "dtype": "bfloat16",
            "eos_token_id": FIRST_SPECIAL,
            "hidden_act": "silu",
            "rms_norm_eps": 1e-6,
        }
        | text,
        "vision_config": {
            "model_type": family,
            "hidden_act": "gelu_pytorch_tanh",
            "in_channels": 3,
            "out_hidden_size": text["hidden_size"],
            "spatial_merge_size": 2,
        }
        | shape
        | vision,
    }
    for key, word in [
        ("vision_start",) * 2,
        ("vision_end",) * 2,
        ("image", "image_pad"),
        ("video", "video_pad"),
    ]:
        config[f"{key}_token_id"] = FIRST_SPECIAL + QWEN_TOKENS.index(f"<|{word}|>")
    common = shape | {
        "merge_size": 2,
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
        "processor_class": "Qwen3VLProcessor",
    }
    images = {
        "size": {"shortest_edge": pixels[0], "longest_edge": pixels[1]},
        "image_processor_type": "Qwen2VLImageProcessorFast",
    }
    videos = {
        "size": {"shortest_edge": pixels[2], "longest_edge": pixels[3]},
        "video_processor_type": "Qwen3VLVideoProcessor",
    }
    return VisionModel(
        name,
        config,
        {"preprocessor_config.json": common | images, "video_preprocessor_config.json": common | videos},
    )


def _ocr(name: str, decoder: Config, sam: Config, clip: Config) -> VisionModel:
    decoder = {
        "bos_token_id": FIRST_SPECIAL,
        "eos_token_id": FIRST_SPECIAL + 1,
        "first_k_dense_replace": 1,
        "max_position_embeddings": 8192,
        "n_shared_experts": 2,
        "num_experts_per_tok": 6,
        "topk_method": "greedy",
        "torch_dtype": "bfloat16",
        "lm_head": True,
        **dict.fromkeys(("use_mla", "rm_head"), False),
        **dict.fromkeys(("n_group", "topk_group"), 1),
        **dict.fromkeys(("kv_lora_rank", "q_lora_rank")),
        **dict.fromkeys(("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"), 0),
    } | decoder
    config = decoder | {
        "architectures": ["DeepseekOCRForCausalLM"],
        "model_type": "deepseek_vl_v2",
        "image_token_index": FIRST_SPECIAL
        + OCR_TOKENS.index("<image>"),  # the published file goes by its tokenizer
        "candidate_resolutions": [[1024, 1024]],
        "global_view_pos": "head",
        "tile_tag": "2D",
        "language_config": {"architectures": ["DeepseekV2ForCausalLM"]} | decoder,
        "projector_config": {
            "input_dim": 2 * clip["width"],
            "model_type": "mlp_projector",
            "n_embed": decoder["hidden_size"],
            "projector_type": "linear",
        },
        "vision_config": {
            "image_size": 1024,
            "mlp_ratio": 3.7362,
            "model_name": "deeplip_b_l",
            "model_type": "vision",
            "width": {"clip-l-14-224": {"image_size": 224, "patch_size": 14} | clip, "sam_vit_b": sam},
        },
    }
    processor = {
        "candidate_resolutions": [[1024, 1024]],
        "downsample_ratio": 4,
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
        "image_token": "<image>",
        "normalize": True,
        "patch_size": 16,
        "processor_class": "DeepseekVLV2Processor",
        "sft_format": "deepseek",
    }
    return VisionModel(name, config, {"processor_config.json": processor})


def _sizes(
    hidden: int, inner: int, layers: int, heads: int, kv_heads: int, vocabulary: int, **more: object
) -> Config:
    keys = (
        "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads vocab_size"
    )
    return dict(zip(keys.split(), (hidden, inner, layers, heads, kv_heads, vocabulary), strict=True)) | more


def _rope(theta: float, sections: list[int], positions: int) -> Config:
    scaling = {"mrope_interleaved": True, "mrope_section": sections, "rope_type": "default"}
    return {
        "head_dim": 2 * sum(sections),
        "rope_theta": theta,
        "rope_scaling": scaling,
        "max_position_embeddings": positions,
    }


def _tower(depth: int, width: int, inner: int, heads: int, side: int, taps: list[int]) -> Config:
    keys = "depth hidden_size intermediate_size num_heads num_position_embeddings deepstack_visual_indexes"
    return dict(zip(keys.split(), (depth, width, inner, heads, side * side, taps), strict=True))


_PUBLISHED_PIXELS = (65536, 16777216, 4096, 25165824)
_PUBLISHED_ROPE = _rope(5e6, [24, 20, 20], 262144)

# fmt: off
MODELS = {model.name: model for model in [
    _ocr("deepseek_ocr", _sizes(64, 101, 3, 4, 4, 263, n_routed_experts=8, moe_intermediate_size=24),
         {"layers": 3, "width": 20, "heads": 2, "global_attn_indexes": [1], "downsample_channels": [22, 42]},
         {"layers": 2, "width": 42, "heads": 2}),
    _qwen("qwen3_vl", True, _sizes(72, 101, 4, 4, 2, 263) | _rope(1000, [6, 5, 5], 4096),
          _tower(4, 40, 67, 2, 7, [0, 1, 3]), (4096, 409600, 4096, 196608)),
    _qwen("qwen3_vl_moe", False,
          _sizes(64, 101, 3, 4, 1, 263, num_experts=7, num_experts_per_tok=3, moe_intermediate_size=24,
                 norm_topk_prob=True) | _rope(100, [3, 3, 2], 4096),
          _tower(2, 144, 150, 2, 12, [1]), (16384, 65536, 4096, 65536)),
]}

FULL_SIZE = {model.name: model for model in [
    _ocr("deepseek_ocr-full",
         _sizes(1280, 6848, 12, 10, 10, 129280, n_routed_experts=64, moe_intermediate_size=896),
         {"layers": 12, "width": 768, "heads": 12, "global_attn_indexes": [2, 5, 8, 11],
          "downsample_channels": [512, 1024]},
         {"layers": 24, "width": 1024, "heads": 16}),
    _qwen("qwen3_vl-2b-full", True, _sizes(2048, 6144, 28, 16, 8, 151936) | _PUBLISHED_ROPE,
          _tower(24, 1024, 4096, 16, 48, [5, 11, 17]), _PUBLISHED_PIXELS),
    _qwen("qwen3_vl_moe-30b-full", False,
          _sizes(2048, 6144, 48, 32, 4, 151936, num_experts=128, num_experts_per_tok=8,
                 moe_intermediate_size=768, norm_topk_prob=True) | _PUBLISHED_ROPE,
          _tower(27, 1152, 4304, 16, 48, [8, 16, 24]), _PUBLISHED_PIXELS),
]}
# fmt: on


def write(name: str, folder: pathlib.Path) -> pathlib.Path:
    return (MODELS | FULL_SIZE)[name].write(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description="Writes random vision models, each into FOLDER/NAME.")
    parser.add_argument("folder", metavar="FOLDER", type=pathlib.Path)
    parser.add_argument("names", metavar="NAME", nargs="*", help=f"default: {', '.join(MODELS)}")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if name not in MODELS | FULL_SIZE]:
        parser.error(f"no model is called {unknown[0]}; choose from {', '.join(MODELS | FULL_SIZE)}")
    for name in arguments.names or MODELS:
        print(write(name, arguments.folder / name))


if __name__ == "__main__":
    main()
