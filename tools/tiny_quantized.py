"""Tiny random models in each quantized safetensors format, rebuilt from their names.

    python tools/tiny_quantized.py FOLDER [NAME ...]

MODELS[name].write(folder) writes one. The packers here need only numpy. quantized_references.py hands the
same codes to each format's own library, and the tests require the same bytes of both.
"""

import dataclasses
import functools
import hashlib
import json
import pathlib
import re
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import tiny_models
import tiny_shapes
from numpy.typing import NDArray
from tiny_models import Tensors, TinyModel, random_words, round_values
from tiny_safetensors import encode_file
from tiny_shapes import Config

Array = NDArray[Any]
Stored = dict[str, tuple[str, Array]]  # by name: the type in safetensors, and an array of the same bytes

PROMPT_LENGTH = 100
_E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)
_E4M3 = np.array([(code % 8 + 8 * (code > 7)) * 2.0 ** (max(code // 8, 1) - 10) for code in range(127)], "f4")
_INTEGERS = {"I8": "i1", "U8": "u1", "F8_E4M3": "u1", "F8_E8M0": "u1", "I32": "<i4", "I64": "<i8"}


# ---- Codes and scales ----


@dataclasses.dataclass(frozen=True)
class Scheme:
    packer: str  # a key of PACKERS
    bits: int = 8
    floats: bool = False
    block: tuple[int, int] = (1, 0)  # the rows and columns that share a scale; 0 is all
    scales: str = "bfloat16"  # or another float type, "e8m0", or "two-level"
    asymmetric: bool = False
    act_order: bool = False
    inputs: str = ""  # "int8", "static", "fp8" or "mxfp8"


@dataclasses.dataclass(frozen=True)
class Layer:
    """A matrix or a stack of them. Integer codes and zero points are signed."""

    name: str
    scheme: Scheme
    codes: Array
    scales: Array
    zeros: Array
    groups: Array  # of each column
    original: Array
    bias: Array | None
    dtype: str  # of the model
    row_scales: Array  # by which two-level scales have been multiplied

    @property
    def module(self) -> str:
        return self.name.removesuffix(".weight")

    def spread(self, blocks: Array) -> Array:
        rows = np.arange(self.codes.shape[-2])
        return blocks[..., rows // (self.scheme.block[0] or len(rows)), :][..., self.groups]

    def levels(self) -> Array:
        if not self.scheme.floats:
            return self.codes.astype(np.float32)
        sign = 1 << (self.scheme.bits - 1)
        magnitudes = (_E4M3 if self.scheme.bits == 8 else _E2M1)[self.codes % sign]
        result: Array = np.where(self.codes >= sign, -magnitudes, magnitudes)
        return result

    def weights(self) -> Array:
        scales = round_values(self.scales, "float16") if self.scheme.scales == "two-level" else self.scales
        result: Array = (self.levels() - self.spread(self.zeros)) * self.spread(scales)
        return result

    def static_input(self) -> tuple[Array, Array]:
        """A scale of few bits, so that products with it are exact, and an offset. ModelSlim calibrates those
        that read one norm alike."""
        shared = re.sub(r"\.([qkv]|gate|up)_proj$", "", self.module)
        word = int(random_words(self.module if self.scheme.packer == "ct" else shared, 1)[0])
        return np.array([(5 + word % 3) / 128], "f4"), np.array([word // 3 % 31 - 15], "f4")


def _nearest_float(values: Array, bits: int) -> Array:
    """Ties go to the even code."""
    table = _E4M3 if bits == 8 else _E2M1
    middles, magnitudes = (table[1:] + table[:-1]) / 2, np.abs(values)
    down, up = np.searchsorted(middles, magnitudes, "left"), np.searchsorted(middles, magnitudes, "right")
    result: Array = np.where(down % 2, up, down) + (np.signbit(values) << (bits - 1))
    return result


def _block_maxima(values: Array, block_rows: int, groups: Array) -> Array:
    by_column = np.maximum.reduceat(np.abs(values), np.arange(0, values.shape[-2], block_rows), -2)
    return np.stack([by_column[..., groups == group].max(-1) for group in range(groups.max() + 1)], -1)


def quantize(name: str, values: Array, scheme: Scheme, bias: Array | None, dtype: str) -> Layer:
    """Rounds to nearest. Each column is first given a gain, so that blocks differ in scale."""
    rows, columns = values.shape[-2:]
    groups = np.arange(columns) // (scheme.block[1] or columns)
    if scheme.act_order:
        groups = groups[np.argsort(random_words(f"{name}/order", columns), kind="stable")]
    values = values * (0.5 + random_words(f"{name}/gain", columns)[groups] % 5 / 4).astype(np.float32)
    maxima = _block_maxima(values, scheme.block[0] or rows, groups)
    half = 1 << (scheme.bits - 1)
    top = np.float32((_E4M3 if scheme.bits == 8 else _E2M1)[-1] if scheme.floats else half - 0.5)

    inverses = 1 / maxima * top
    scales: Array = 1 / inverses
    row_scales = round_values(maxima.max(-1, keepdims=True) / 127, "bfloat16")
    if scheme.scales == "e8m0":
        fractions, exponents = np.frexp(scales)
        scales = np.ldexp(np.float32(1), exponents - (fractions == 0.5))
    elif scheme.scales == "two-level":
        scales = np.ceil(scales / row_scales) * row_scales
    else:
        scales = round_values(scales, scheme.scales)
    zeros = np.zeros_like(scales)
    if scheme.asymmetric:
        zeros += random_words(f"{name}/zeros", zeros.size).reshape(zeros.shape) % 4 - 2.0

    layer = Layer(name, scheme, values, scales, zeros, groups, values, bias, dtype, row_scales)
    scaled = values * layer.spread(inverses if scheme.scales == "float32" else 1 / scales)
    if scheme.floats:
        return dataclasses.replace(layer, codes=_nearest_float(scaled, scheme.bits))
    return dataclasses.replace(layer, codes=np.clip(np.rint(scaled) + layer.spread(zeros), -half, half - 1))


# ---- Packers ----


def stored(values: Array, dtype: str) -> tuple[str, Array]:
    if dtype in _INTEGERS:
        return dtype, values.astype(np.int64).astype(_INTEGERS[dtype])
    data = tiny_models.encode_values(np.array(values, np.float32), dtype)
    return tiny_models.STORED_TYPES[dtype], np.frombuffer(
        data, "<f4" if dtype == "float32" else "<u2"
    ).reshape(values.shape)


def _pack(fields: Array, bits: int, dtype: str, axis: int = -1) -> tuple[str, Array]:
    """Fills words from the lowest bit up, along an axis."""
    fields = np.moveaxis(fields.astype(np.int64).astype(np.uint8), axis, -1)
    stream = np.unpackbits(fields[..., None], -1, bits, "little").reshape(*fields.shape[:-1], -1)
    word = np.dtype(_INTEGERS[dtype])
    padding = [(0, 0)] * (stream.ndim - 1) + [(0, -stream.shape[-1] % (8 * word.itemsize))]
    words = np.ascontiguousarray(np.packbits(np.pad(stream, padding), -1, "little")).view(word)
    return dtype, np.moveaxis(words, -1, axis)


def _scales(layer: Layer, exponent_type: str = "U8") -> tuple[str, Array]:
    if layer.scheme.scales == "e8m0":
        return stored(np.frexp(layer.scales)[1] + 126, exponent_type)
    return stored(layer.scales, layer.scheme.scales)


def _compressed_tensors(layer: Layer) -> Stored:
    scheme, name, half = layer.scheme, layer.name, 1 << (layer.scheme.bits - 1)
    kind, scales = _scales(layer)
    shape = (1,) if scheme.block == (0, 0) else scales.shape
    tensors = {f"{name}_scale": (kind, scales.reshape(shape))}
    if scheme.floats:
        tensors |= (
            {name: stored(layer.codes, "F8_E4M3")}
            if scheme.bits == 8
            else {f"{name}_packed": _pack(layer.codes, 4, "U8")}
        )
    elif ct_format(scheme) == "int-quantized":
        tensors[name] = stored(layer.codes, "I8")
    else:
        tensors[f"{name}_packed"] = _pack(layer.codes + half, scheme.bits, "I32")
        tensors[f"{name}_shape"] = stored(np.array(layer.codes.shape), "I64")
    if scheme.asymmetric:
        packed = _pack(layer.zeros + half, scheme.bits, "I32", -2)
        unpacked = stored(layer.zeros.reshape(shape), "I8")
        tensors[f"{name}_zero_point"] = unpacked if name in tensors else packed
    if scheme.act_order:
        tensors[f"{name}_g_idx"] = stored(layer.groups, "I32")
    if scheme.inputs == "static":
        scale, zero = layer.static_input()
        tensors[f"{layer.module}.input_scale"] = stored(scale, scheme.scales)
        tensors[f"{layer.module}.input_zero_point"] = stored(zero, "I8")
    return tensors


def _fp8(layer: Layer) -> Stored:
    return {layer.name: stored(layer.codes, "F8_E4M3"), f"{layer.name}_scale_inv": _scales(layer, "F8_E8M0")}


def _auto_fp8(layer: Layer) -> Stored:
    return {
        layer.name: stored(layer.codes, "F8_E4M3"),
        f"{layer.name}_scale": stored(layer.scales.reshape(()), "float32"),
        f"{layer.module}.input_scale": stored(np.array(0.01), "float32"),
    }


def _gpt_oss(layer: Layer) -> Stored:
    blocks = layer.codes.reshape(*layer.scales.shape, 32)
    return {f"{layer.name}_blocks": _pack(blocks, 4, "U8"), f"{layer.name}_scales": _scales(layer)}


def _awq(layer: Layer) -> Stored:
    def pack(fields: Array) -> tuple[str, Array]:
        evens_first = fields.T.reshape(-1, 4, 2).swapaxes(1, 2).reshape(fields.T.shape)
        return _pack(evens_first + 8, 4, "I32")

    arrays = {
        "qweight": pack(layer.codes),
        "qzeros": pack(layer.zeros),
        "scales": stored(layer.scales.T, "float16"),
    }
    return {f"{layer.module}.{key}": value for key, value in arrays.items()}


def _gptq(layer: Layer) -> Stored:
    bits, half = layer.scheme.bits, 1 << (layer.scheme.bits - 1)
    less_one = layer.scheme.packer != "gptq-v2"
    _, zeros = _pack(layer.zeros.T + half - (less_one and bits == 3), bits, "I32")
    if less_one and bits != 3:
        zeros = zeros - np.int64((2**32 - 1) // (2**bits - 1))
    arrays = {
        "qweight": _pack(layer.codes.T + half, bits, "I32", 0),
        "qzeros": stored(zeros, "I32"),
        "scales": stored(layer.scales.T, "float16"),
        "g_idx": stored(layer.groups, "I32"),
    }
    return {f"{layer.module}.{key}": value for key, value in arrays.items()}


def _modelslim_static(layer: Layer) -> Stored:
    scale, offset = layer.static_input()
    deq_scale = scale * layer.scales[:, 0]
    quant_bias = np.rint(
        (0 if layer.bias is None else layer.bias) / deq_scale - layer.levels().sum(1) * offset
    )
    return {
        "input_scale": stored(scale, "float32"),
        "input_offset": stored(offset, "float32"),
        "quant_bias": stored(quant_bias, "I32"),
        "deq_scale": stored(deq_scale, "float32")
        if layer.dtype == "bfloat16"
        else stored(deq_scale.view("<i4"), "I64"),
    }


def _modelslim(layer: Layer) -> Stored:
    scheme, old = layer.scheme, layer.scheme.packer == "modelslim-old"
    arrays = {"weight": stored(layer.codes, "F8_E4M3" if scheme.floats else "I8")}
    if scheme.bits == 4 and not old:
        arrays["weight"] = _pack(layer.codes, 4, "U8") if scheme.floats else _pack(layer.codes, 4, "I8", 0)
    if scheme.bits == 4 and not old and not scheme.floats:
        parts = 16 if layer.module.endswith(("down_proj", "o_proj")) else 1
        products = (layer.levels() * layer.spread(layer.scales)).reshape(len(layer.codes), parts, -1)
        arrays["scale_bias"] = stored(8 * products.sum(-1), "float32")

    levels = {"": layer.scales}
    if scheme.scales == "two-level":
        levels = {"": layer.row_scales, "_second": layer.scales / layer.row_scales}
    if scheme.floats:
        arrays["weight_scale"] = _scales(layer)
    elif old or scheme.inputs != "static":
        for suffix, scales in levels.items():
            arrays[f"weight_scale{suffix}"] = stored(scales, "float32")
            arrays[f"weight_offset{suffix}"] = stored(0 * scales, "float32")
    if scheme.inputs == "static":
        arrays |= _modelslim_static(layer)
    return {f"{layer.module}.{key}": value for key, value in arrays.items()}


PACKERS: dict[str, Callable[[Layer], Stored]] = {
    "ct": _compressed_tensors,
    "fp8": _fp8,
    "auto-fp8": _auto_fp8,
    "gpt-oss": _gpt_oss,
    "awq": _awq,
    "auto-gptq": _gptq,
    "gptq-v1": _gptq,
    "gptq-v2": _gptq,
    "modelslim": _modelslim,
    "modelslim-old": _modelslim,
}


# ---- Configs ----


def ct_format(scheme: Scheme) -> str:
    if scheme.scales == "e8m0":
        return "mxfp8-quantized" if scheme.bits == 8 else "mxfp4-pack-quantized"
    if scheme.floats:
        return "float-quantized"
    return "int-quantized" if scheme.bits == 8 and scheme.inputs else "pack-quantized"


_CT_MX = {"type": "float", "strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}
_CT_INPUTS: dict[str, Config] = {
    "int8": {"type": "int", "strategy": "token", "dynamic": True, "symmetric": True},
    "static": {"type": "int", "strategy": "tensor", "dynamic": False, "symmetric": False},
    "fp8": {"type": "float", "strategy": "token", "dynamic": True, "symmetric": True},
    "mxfp8": _CT_MX | {"dynamic": True, "symmetric": True},
}


def ct_group(scheme: Scheme, *targets: str) -> Config:
    rows, columns = scheme.block
    weights: Config = {
        "num_bits": scheme.bits,
        "type": "float" if scheme.floats else "int",
        "symmetric": not scheme.asymmetric,
        "strategy": "block" if rows > 1 else "group" if columns else "channel" if rows else "tensor",
        "group_size": columns if rows == 1 and columns else None,
        "block_structure": [rows, columns] if rows > 1 else None,
        "actorder": "group" if scheme.act_order else None,
        "dynamic": False,
        "observer": "minmax",
    }
    return {
        "targets": list(targets),
        "format": ct_format(scheme),
        "weights": weights | (_CT_MX if scheme.scales == "e8m0" else {}),
        "input_activations": {"num_bits": 8} | _CT_INPUTS[scheme.inputs] if scheme.inputs else None,
        "output_activations": None,
    }


def _ct(*groups: Config, ignore: tuple[str, ...] = ("lm_head", "re:.*mlp.gate$")) -> Config:
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": groups[0]["format"] if len(groups) == 1 else "mixed-precision",
        "config_groups": {f"group_{i}": group for i, group in enumerate(groups)},
        "ignore": list(ignore),
        "kv_cache_scheme": None,
    }


def modelslim_type(scheme: Scheme) -> str:
    if scheme.floats:
        return "W8A8_MXFP8" if scheme.bits == 8 else "W4A8_MXFP"
    return "W8A8" if scheme.inputs == "static" else f"W{scheme.bits}A8_DYNAMIC"


# ---- Models ----


def encode(tensors: Stored) -> bytes:
    return encode_file({name: (kind, x.shape, x.tobytes()) for name, (kind, x) in sorted(tensors.items())})


def digest(tensors: Stored) -> str:
    return hashlib.sha256(encode(tensors)).hexdigest()[:16]


def weights_digest(weights: Tensors) -> str:
    """Adding 0 makes the two zeros one."""
    return digest({name: stored(values + 0, "float32") for name, values in weights.items()})


@dataclasses.dataclass(frozen=True)
class QuantizedModel:
    base: TinyModel
    schemes: dict[
        str, Scheme
    ]  # the first pattern found in a matrix's name decides; with none it stays as it is
    quantization: Config
    config_file: str = "config.json"
    weight_files: tuple[str, ...] = ("model.safetensors",)
    added_biases: str = ""  # a pattern for the modules that gain one

    @property
    def config(self) -> Config:
        return self.base.config | (
            {"quantization_config": self.quantization} if self.config_file == "config.json" else {}
        )

    def prompt(self) -> list[int]:
        return self.base.prompt()[:PROMPT_LENGTH]

    @functools.cached_property
    def floats(self) -> Tensors:
        """Every tensor before it is quantized."""
        tensors = self.base.tensors()
        for name in [name for name in tensors if self.added_biases and re.search(self.added_biases, name)]:
            words = random_words(f"{name}/bias", len(tensors[name]))
            tensors[name.replace(".weight", ".bias")] = (words / 2**32 - 0.5).astype(np.float32)
        return {name: round_values(values, self.base.dtype) for name, values in tensors.items()}

    @functools.cached_property
    def layers(self) -> dict[str, Layer]:
        layers = {}
        for name, values in self.floats.items():
            scheme = next(
                (scheme for pattern, scheme in self.schemes.items() if re.search(pattern, name)), None
            )
            if scheme and values.ndim > 1 and not name.endswith("bias"):
                bias = self.floats.get(name.removesuffix("weight") + "bias")
                matrix = values.swapaxes(1, 2) if scheme.packer == "gpt-oss" else values
                layers[name] = quantize(name, matrix, scheme, bias, self.base.dtype)
        return layers

    def packed(self) -> Stored:
        return {
            name: value
            for layer in self.layers.values()
            for name, value in PACKERS[layer.scheme.packer](layer).items()
        }

    def tensors(self) -> Stored:
        rest = {name: values for name, values in self.floats.items() if name not in self.layers}
        return {name: stored(values, self.base.dtype) for name, values in rest.items()} | self.packed()

    def description(self) -> Config:
        """ModelSlim's, or else just the quantization config."""
        if "model_quant_type" not in self.quantization:
            return self.quantization
        types = dict.fromkeys(self.floats, "FLOAT")
        for layer in self.layers.values():
            types |= dict.fromkeys(_modelslim(layer), modelslim_type(layer.scheme))
        return types | self.quantization

    def write(self, folder: pathlib.Path, tensors: Stored | None = None) -> pathlib.Path:
        """Writes a complete model, with `tensors` in place of its own if they are given."""
        items = list((self.tensors() if tensors is None else tensors).items())
        folder.mkdir(parents=True, exist_ok=True)
        files = {
            self.config_file: self.description(),
            "config.json": self.config,
            "tokenizer.json": tiny_models.byte_tokenizer(),
        }
        for file, contents in files.items():
            (folder / file).write_text(json.dumps(contents, indent=2) + "\n")
        for i, file in enumerate(self.weight_files):
            (folder / file).write_bytes(encode(dict(items[i :: len(self.weight_files)])))
        return folder


def _base(family: str, layout: tiny_shapes.Layout = tiny_shapes.SEPARATE, **keys: Any) -> TinyModel:
    config = tiny_models.class_keys(family) | {
        "vocab_size": 263,
        "hidden_size": 128,
        "intermediate_size": 192,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 32,
        "max_position_embeddings": 1024,
        "rms_norm_eps": 1e-5,
        "dtype": "bfloat16",
    }
    return TinyModel(f"{family}-quantized", config | keys, layout=layout)


def _one_group(base: TinyModel, scheme: Scheme) -> QuantizedModel:
    return QuantizedModel(base, {_PROJECTIONS: scheme}, _ct(ct_group(scheme, "Linear")))


def _described(base: TinyModel, schemes: dict[str, Scheme], **changes: Any) -> QuantizedModel:
    first = next(iter(schemes.values()))
    keys = {
        "model_quant_type": modelslim_type(first),
        "version": "1.0.0",
        "group_size": first.block[1],
        "metadata": {},
    }
    model = QuantizedModel(
        base, schemes, keys, "quant_model_description.json", ("quant_model_weights.safetensors",)
    )
    return dataclasses.replace(model, **changes)


def _old(base: TinyModel, schemes: dict[str, Scheme], added_biases: str = "") -> QuantizedModel:
    """As ModelSlim wrote before version 1.0.0 of its format."""
    kind = modelslim_type(next(iter(schemes.values())))
    schemes = {
        pattern: dataclasses.replace(scheme, packer="modelslim-old") for pattern, scheme in schemes.items()
    }
    files = (
        f"quant_model_description_{kind.lower()}.json",
        (f"quant_model_weight_{kind.lower()}.safetensors",),
    )
    return QuantizedModel(base, schemes, {"model_quant_type": kind}, *files, added_biases)


# fmt: off
_PROJECTIONS = r"_proj(_with_mqa)?\.weight|\.w[123]\."
_EXPERTS = r"\.experts\."

_LLAMA, _QWEN2, _QWEN3 = _base("llama"), _base("qwen2"), _base("qwen3", dtype="float16")
_ODD = _base("llama", hidden_size=77, intermediate_size=53, num_attention_heads=7, num_key_value_heads=1,
             head_dim=18, mlp_bias=True)
_ROUTED: Config = {"num_experts_per_tok": 2, "intermediate_size": 64}
_QWEN3_MOE = _base("qwen3_moe", num_experts=4, moe_intermediate_size=64, norm_topk_prob=True, **_ROUTED)
_MIXTRAL = _base("mixtral", tiny_shapes.MIXTRAL, num_local_experts=4, **_ROUTED)
_FUSED = _base("mixtral", tiny_shapes.FUSED, num_local_experts=4, **_ROUTED)
_GRANITE = _base("granitemoe", tiny_shapes.GRANITE, num_local_experts=4, num_experts_per_tok=2,
                 intermediate_size=42, attention_multiplier=0.15, embedding_multiplier=6.0)
_GPT_OSS = _base("gpt_oss", tiny_shapes.GPT_OSS, num_local_experts=4, attention_bias=True, sliding_window=19,
                 **_ROUTED)
_DEEPSEEK = _base("deepseek_v3", n_routed_experts=4, moe_intermediate_size=64, first_k_dense_replace=1,
                  n_shared_experts=1, n_group=1, topk_group=1, topk_method="noaux_tc",
                  kv_lora_rank=64, q_lora_rank=64, qk_nope_head_dim=32, qk_rope_head_dim=16, v_head_dim=32,
                  num_key_value_heads=4, head_dim=16, routed_scaling_factor=1.0, **_ROUTED)

_STATIC, _DYNAMIC = Scheme("modelslim", inputs="static"), Scheme("modelslim", inputs="int8")
_W4A8 = Scheme("modelslim", 4, inputs="int8")
_W4A8_GROUPS = Scheme("modelslim", 4, block=(1, 64), scales="two-level", inputs="int8")
_MXFP8 = Scheme("modelslim", 8, True, (1, 32), "e8m0", inputs="mxfp8")
_MXFP4 = dataclasses.replace(_MXFP8, bits=4)

_CT_INT8 = Scheme("ct", asymmetric=True)
_CT_INT8_TENSOR = Scheme("ct", block=(0, 0), asymmetric=True, inputs="int8")
_CT_INT4 = Scheme("ct", 4, scales="float16", asymmetric=True)
_CT_FP8_TENSOR = Scheme("ct", floats=True, block=(0, 0))
_CT_FP8_CHANNEL = Scheme("ct", floats=True, inputs="fp8")
_CT_FP8_BLOCK = Scheme("ct", floats=True, block=(16, 32), scales="float32", inputs="fp8")

_GPTQ = Scheme("auto-gptq", 4, block=(1, 128), scales="float16")
_GPTQ_KEYS: Config = {"bits": 4, "group_size": 128, "damp_percent": 0.1, "true_sequential": True}
_AWQ = Scheme("awq", 4, block=(1, 64), scales="float16", asymmetric=True)


def _gptq_mixed(base: TinyModel, packer: str, name: str) -> QuantizedModel:
    """Other widths in some layers, whose zero points of 2 bits include 0."""
    usual = Scheme(packer, 4, block=(1, 32), scales="float16", asymmetric=True)
    widths = {"q_proj": 8, "k_proj": 3, "o_proj": 2}
    schemes = {key: dataclasses.replace(usual, bits=bits, block=(1, 0)) for key, bits in widths.items()}
    dynamic = {f"+:.*\\.{key}": {"bits": bits, "group_size": -1} for key, bits in widths.items()}
    return QuantizedModel(base, schemes | {_PROJECTIONS: usual}, {
        "quant_method": "gptq", "checkpoint_format": name, "bits": 4, "group_size": 32, "sym": False,
        "pack_dtype": "int32", "dynamic": {"-:.*\\.gate$": {}} | dynamic})


MODELS = {
    "modelslim-w8a8": _described(_QWEN2, {r"(attn\..|gate|up)_proj": _STATIC, r"1\.mlp\.down": _DYNAMIC}),
    "modelslim-w8a8-dynamic": _described(
        _QWEN3_MOE, {"o_proj": dataclasses.replace(_DYNAMIC, block=(1, 64)), _PROJECTIONS: _DYNAMIC}),
    "modelslim-w8a8-smoothed": _old(_QWEN3, {r"([qk]|gate|up)_proj": _STATIC, "down_proj": _DYNAMIC},
                                    r"layernorm|model\.norm|([qkv]|gate|up|down)_proj"),
    "modelslim-w4a8": _described(
        _DEEPSEEK, {_EXPERTS: _W4A8, r"mlp.*_proj": _DYNAMIC, r"(q_.|kv_a|o)_proj": _STATIC},
        added_biases="q_a_layernorm|input_layernorm",
        weight_files=tuple(f"quant_model_weights-0000{i}-of-00002.safetensors" for i in (1, 2))),
    "modelslim-w4a8-groups": _described(_QWEN3_MOE, {_EXPERTS: _W4A8_GROUPS, _PROJECTIONS: _DYNAMIC}),
    "modelslim-w4a8-unpacked": _old(_LLAMA, {r"mlp.*_proj": _W4A8_GROUPS, _PROJECTIONS: _W4A8}),
    "modelslim-mxfp8": _described(_LLAMA, {_PROJECTIONS: _MXFP8}),
    "modelslim-w4a8-mxfp": _described(_QWEN3_MOE, {_EXPERTS: _MXFP4, _PROJECTIONS: _MXFP8}),

    "ct-w8a8": _one_group(_ODD, Scheme("ct", inputs="int8")),
    "ct-w8a8-static": _one_group(_LLAMA, Scheme("ct", block=(0, 0), inputs="static")),
    "ct-w4a8": _one_group(_QWEN3_MOE, Scheme("ct", 4, block=(1, 32), inputs="int8")),
    "ct-w4a16-act-order": _one_group(
        _QWEN3_MOE, Scheme("ct", 4, block=(1, 32), asymmetric=True, act_order=True)),
    "ct-mxfp4": _one_group(_LLAMA, dataclasses.replace(_MXFP4, packer="ct")),
    "ct-mxfp8": _one_group(_QWEN3_MOE, dataclasses.replace(_MXFP8, packer="ct")),
    "ct-mixed": QuantizedModel(
        _ODD,
        {r"0\.self_attn\.q": _CT_FP8_TENSOR, r"attn\.[qk]": _CT_FP8_CHANNEL, "embed": _CT_INT8,
         r"(gate|down)_proj": _CT_FP8_BLOCK, "o_proj": _CT_INT8_TENSOR, "up_proj|lm_head": _CT_INT4},
        _ct(ct_group(_CT_INT4, "Linear"), ct_group(_CT_FP8_BLOCK, "re:.*(gate|down)_proj$"),
            ct_group(_CT_FP8_CHANNEL, r"re:model\..*attn\.[qk]"), ct_group(_CT_INT8, "Embedding"),
            ct_group(_CT_FP8_TENSOR, "model.layers.0.self_attn.q_proj"),
            ct_group(_CT_INT8_TENSOR, "re:.*o_proj"), ignore=("re:.*v_proj",))),
    "ct-fused": QuantizedModel(
        _GRANITE, {"_linear": _CT_INT4, _PROJECTIONS: _CT_FP8_CHANNEL},
        _ct(ct_group(_CT_FP8_CHANNEL, "Linear"), ct_group(_CT_INT4, "GraniteMoeParallelExperts"),
            ignore=("lm_head", "re:.*router"))),

    "fp8-block": QuantizedModel(_DEEPSEEK, {_PROJECTIONS: Scheme("fp8", 8, True, (16, 64), "float32")}, {
        "quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [16, 64]}),
    "fp8-fused": QuantizedModel(_FUSED, {"_proj": Scheme("fp8", 8, True, (64, 64), "e8m0")}, {
        "quant_method": "fp8", "scale_fmt": "ue8m0", "weight_block_size": [64, 64]}),
    "fp8-tensor": QuantizedModel(_MIXTRAL, {_PROJECTIONS: Scheme("auto-fp8", 8, True, (0, 0), "float32")}, {
        "quant_method": "fp8", "activation_scheme": "static", "ignored_layers": ["lm_head"]}),
    "gpt-oss-mxfp4": QuantizedModel(_GPT_OSS, {_EXPERTS: Scheme("gpt-oss", 4, True, (1, 32), "e8m0")}, {
        "quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]}),

    "awq": QuantizedModel(_QWEN2, {_PROJECTIONS: _AWQ}, {
        "quant_method": "awq", "bits": 4, "group_size": 64, "version": "gemm", "zero_point": True}),
    "awq-experts": QuantizedModel(_MIXTRAL, {_PROJECTIONS: _AWQ}, {
        "zero_point": True, "q_group_size": 64, "w_bit": 4, "version": "GEMM"}, "quant_config.json"),
    "gptq": QuantizedModel(_QWEN3, {_PROJECTIONS: _GPTQ}, _GPTQ_KEYS | {"quant_method": "gptq", "sym": True}),
    "gptq-act-order": QuantizedModel(
        _base("llama", intermediate_size=160),
        {_PROJECTIONS: dataclasses.replace(_GPTQ, block=(1, 64), asymmetric=True, act_order=True)},
        _GPTQ_KEYS | {"group_size": 64, "desc_act": True, "sym": False}, "quantize_config.json",
        ("gptq_model-4bit-64g.safetensors",), "_proj"),
    "gptq-v1-mixed": _gptq_mixed(_LLAMA, "gptq-v1", "gptq"),
    "gptq-v2-experts": _gptq_mixed(_QWEN3_MOE, "gptq-v2", "gptq_v2"),
}
# fmt: on


if __name__ == "__main__":
    if len(sys.argv) < 2 or not set(sys.argv[2:]) <= set(MODELS):
        sys.exit(f"usage: {sys.argv[0]} FOLDER [NAME ...], where the names are {', '.join(MODELS)}")
    for chosen in sys.argv[2:] or MODELS:
        print(MODELS[chosen].write(pathlib.Path(sys.argv[1]) / chosen))
