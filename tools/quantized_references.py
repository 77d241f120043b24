"""Runs each format's own packing code on the tiny quantized models, and records in tests/reference/ what it
stores, what it reads back, and what transformers computes from that.

    pip install -r tools/requirements.txt
    pip install --no-deps -r tools/requirements-packers.txt
    python tools/quantized_references.py
"""

import dataclasses
import importlib
import importlib.metadata
import importlib.util
import pathlib
import sys
import tempfile
import types
import unittest.mock
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import make_references
import numpy as np
import torch
import transformers
from tiny_models import Tensors
from tiny_quantized import (
    MODELS,
    PACKERS,
    Array,
    Layer,
    QuantizedModel,
    Stored,
    digest,
    modelslim_type,
    weights_digest,
)

LIBRARIES = ["compressed-tensors", "msmodelslim", "autoawq", "auto-gptq", "gptqmodel", "transformers"]
TYPES = {
    torch.float32: ("F32", "<f4"),
    torch.float16: ("F16", "<u2"),
    torch.bfloat16: ("BF16", "<u2"),
    torch.float8_e4m3fn: ("F8_E4M3", "u1"),
    torch.float8_e8m0fnu: ("F8_E8M0", "u1"),
    torch.int8: ("I8", "i1"),
    torch.uint8: ("U8", "u1"),
    torch.int32: ("I32", "<i4"),
    torch.int64: ("I64", "<i8"),
}

# What a library stores for a layer, by name, and the weights that it reads from that.
Packed = tuple[dict[str, Any], Any]


def load(module: str) -> Any:
    """The packers of AutoAWQ and AutoGPTQ import beside today's transformers, but their __init__ do not."""
    package = module.split(".")[0]
    if package in ("awq", "auto_gptq") and package not in sys.modules:
        spec = importlib.util.find_spec(package)
        sys.modules[package] = types.ModuleType(package)
        sys.modules[package].__path__ = list((spec and spec.submodule_search_locations) or [])
    return importlib.import_module(module)


def tensor(values: Array) -> Any:
    return torch.tensor(np.ascontiguousarray(values), dtype=torch.float32)


def as_stored(value: Any) -> tuple[str, Array]:
    name, dtype = TYPES[value.dtype]
    return name, value.detach().flatten().contiguous().view(torch.uint8).numpy().view(dtype).reshape(
        value.shape
    )


def linear(layer: Layer) -> Any:
    module = torch.nn.Linear(*layer.codes.shape[::-1], bias=False).requires_grad_(False)
    module.weight.data = tensor(layer.weights())
    return module


# ---- compressed-tensors ----


def matched_scheme(layer: Layer, model: QuantizedModel) -> Any:
    """The library's own reading of the config."""
    config = load("compressed_tensors.quantization").QuantizationConfig.model_validate(model.quantization)
    match = load("compressed_tensors.utils.match")
    kind = (
        "Embedding"
        if "embed" in layer.name
        else "GraniteMoeParallelExperts"
        if layer.codes.ndim == 3
        else "Linear"
    )
    module = type(kind, (torch.nn.Module,), {})()
    schemes = {target: scheme for scheme in config.config_groups.values() for target in scheme.targets}
    if match.is_match(layer.module, module, config.ignore):
        raise SystemExit(f"compressed-tensors ignores {layer.module}")
    return schemes[match.match_targets(layer.module, module, schemes)[0]]


def compress_matrix(layer: Layer, scheme: Any) -> Packed:
    compressor = load("compressed_tensors.compressors").BaseCompressor.get_value_from_registry(scheme.format)
    scales = tensor(layer.scales.reshape(1) if layer.scheme.block == (0, 0) else layer.scales)
    state = {
        "weight": tensor(layer.original if layer.scheme.scales == "e8m0" else layer.weights()),
        "weight_scale": scales,
    }
    if layer.scheme.asymmetric:
        state["weight_zero_point"] = tensor(layer.zeros).reshape(scales.shape).to(torch.int8)
    if layer.scheme.act_order:
        state["weight_g_idx"] = tensor(layer.groups).int()
    if layer.scheme.inputs == "static":
        scale, zero = layer.static_input()
        state |= {"input_scale": tensor(scale), "input_zero_point": tensor(zero).to(torch.int8)}
    state = compressor.compress(state, scheme)
    if layer.scheme.block[0] > 1:  # `decompress` guesses the blocks from the shapes, and misses short ones
        weights = load("compressed_tensors.quantization").dequantize(
            state["weight"], scales, args=scheme.weights
        )
    else:
        weights = compressor.decompress(state, scheme)["weight"]
    narrowed = {
        key: value.to(getattr(torch, layer.scheme.scales))
        for key, value in state.items()
        if value.dtype == torch.float32
    }
    return state | narrowed, weights


def compressed_tensors(layer: Layer, model: QuantizedModel) -> Packed:
    """The library packs matrices, so fused experts are a stack of its results."""
    scheme = matched_scheme(layer, model)
    if layer.codes.ndim == 2:
        state, weights = compress_matrix(layer, scheme)
    else:
        arrays = zip(layer.codes, layer.scales, layer.zeros, strict=True)
        parts = [
            compress_matrix(dataclasses.replace(layer, codes=c, scales=s, zeros=z), scheme)
            for c, s, z in arrays
        ]
        weights = torch.stack([part[1] for part in parts])
        state = {key: torch.stack([part[0][key] for part in parts]) for key in parts[0][0]}
        state["weight_shape"] = torch.tensor(weights.shape)
    return {f"{layer.module}.{key}": value for key, value in state.items()}, weights


# ---- transformers ----


def fp8(layer: Layer, model: QuantizedModel) -> Packed:
    """It finds the scales itself. AutoFP8's tensors are its own under other names."""
    library = load("transformers.integrations.finegrained_fp8")
    keys = {"weight_block_size": None, "scale_fmt": "float"} | model.quantization
    quantizer = SimpleNamespace(quantization_config=SimpleNamespace(**keys))
    state = library.Fp8Quantize(quantizer).convert({layer.name: tensor(layer.original)})
    codes, scales = state.values()
    if layer.scheme.packer == "auto-fp8":
        state = {
            layer.name: codes,
            f"{layer.name}_scale": scales.reshape(()),
            f"{layer.module}.input_scale": torch.tensor(0.01),
        }
    return state, library.Fp8Dequantize(quantizer)._dequantize_one(codes, scales, torch.float32)


def gpt_oss(layer: Layer, _: QuantizedModel) -> Packed:
    """Its packer needs a GPU, so only its reader is run, on our bytes."""
    state = {name: torch.tensor(array) for name, (_, array) in PACKERS["gpt-oss"](layer).items()}
    weights = load("transformers.integrations.mxfp4").convert_moe_packed_tensors(
        *state.values(), dtype=torch.float32
    )
    return state, weights.transpose(1, 2)


# ---- AWQ and GPTQ ----


def buffers(layer: Layer, module: Any, *names: str) -> dict[str, Any]:
    return {
        f"{layer.module}.{name}": getattr(module, name).clone()
        for name in ("qweight", "qzeros", "scales", *names)
    }


def awq(layer: Layer, _: QuantizedModel) -> Packed:
    size = layer.scheme.block[1]
    module = load("awq.modules.linear.gemm").WQLinear_GEMM.from_linear(
        linear(layer), 4, size, scales=tensor(layer.scales.T), zeros=tensor(layer.zeros.T + 8)
    )
    weights = load("awq.utils.packing_utils").dequantize_gemm(
        module.qweight, module.qzeros, module.scales.float(), 4, size
    )
    return buffers(layer, module), weights.T


def gptq_arguments(layer: Layer) -> tuple[Any, ...]:
    zeros = layer.zeros + (1 << (layer.scheme.bits - 1))
    return linear(layer), tensor(layer.scales), tensor(zeros), tensor(layer.groups).int()


def auto_gptq(layer: Layer, _: QuantizedModel) -> Packed:
    rows, columns = layer.codes.shape
    module = load("auto_gptq.nn_modules.qlinear.qlinear_cuda").QuantLinear(
        layer.scheme.bits, layer.scheme.block[1], columns, rows, False
    )
    module.pack(*gptq_arguments(layer))
    weights = module(torch.eye(columns)).T
    module.scales = module.scales.half()
    return buffers(layer, module, "g_idx"), weights


def gptq_model(layer: Layer, _: QuantizedModel) -> Packed:
    """It packs version 2, and converts to and from version 1 as it saves and loads."""
    (rows, columns), bits, old = layer.codes.shape, layer.scheme.bits, layer.scheme.packer == "gptq-v1"
    converter = load("gptqmodel.utils.model")
    module = load("gptqmodel.nn_modules.qlinear.torch").TorchLinear(
        bits, layer.scheme.block[1] or -1, False, False, columns, rows
    )
    module.pack_original(*gptq_arguments(layer))
    if old:
        converter.convert_gptq_v2_to_v1_format_module(
            module, SimpleNamespace(bits=bits, pack_dtype=torch.int32)
        )
    state = buffers(layer, module, "g_idx")
    if old:
        converter.convert_gptq_v1_to_v2_format_module(module, bits, torch.int32)
    module.post_init()
    module.scales = module.scales.float()
    return state, module.dequantize_weight().T


# ---- ModelSlim ----

SAVERS = {
    "W8A8": "on_w8a8_static",
    "W8A8_DYNAMIC": "on_w8a8_dynamic_per_channel",
    "W4A8_DYNAMIC": "on_w4a8_dynamic",
    "W8A8_MXFP8": "on_w8a8_mx_dynamic_per_block",
    "W4A8_MXFP": "on_w4a8_mx_dynamic_per_block",
}


def modelslim_scales(layer: Layer) -> Any:
    if layer.scheme.floats:
        return tensor(np.log2(layer.scales)[..., None])
    return tensor(layer.scales).squeeze(1)


def modelslim_weights(layer: Layer) -> Any:
    """This starts from the codes, not from the files. ModelSlim never joins two levels of scales, so for
    those the formula is that of SGLang's Ascend back end."""
    if layer.scheme.scales == "two-level":
        return tensor(layer.weights())
    ir, dequantize = load("msmodelslim.ir.qal"), load("msmodelslim.ir.api").dequantize
    kind = ir.QDType[f"{'MXFP' if layer.scheme.floats else 'INT'}{layer.scheme.bits}"]
    scope = ir.QScope.PER_BLOCK if layer.scheme.floats else ir.QScope.PER_CHANNEL
    parameters = ir.QParam(ir.QScheme(scope, kind, True), {"scale": modelslim_scales(layer)})
    levels = tensor(layer.levels())
    if layer.scheme.floats:
        return dequantize(ir.QStorage(kind, levels.reshape(len(levels), -1, 32)), parameters).value.flatten(1)
    if size := layer.scheme.block[1]:
        extra = {"scale": tensor(layer.scales), "offset": tensor(layer.zeros), "group_size": size}
        parameters = ir.QParam(ir.QScheme(ir.QScope.PER_GROUP, kind, True), extra)
    return dequantize(ir.QStorage(kind, levels.T.to(torch.int8)), parameters).value.T


def save_by_new_modelslim(layer: Layer) -> list[tuple[str, str, Any]]:
    written: list[tuple[str, str, Any]] = []
    saver = SimpleNamespace(
        write_tensor=lambda *entry: written.append(entry),
        update_quant_type=lambda _: None,
        _global_torch_dtype_is_bf16=layer.dtype == "bfloat16",
    )
    scale, offset = map(tensor, layer.static_input())
    module = SimpleNamespace(
        weight=tensor(layer.levels()),
        weight_scale=modelslim_scales(layer),
        bias=None if layer.bias is None else tensor(layer.bias),
        input_scale=scale,
        input_offset=offset,
        w_axes=-1,
        group_size=layer.scheme.block[1],
    )
    library = load("msmodelslim.core.quant_service.modelslim_v1.save.ascendv1")
    method = SAVERS[modelslim_type(layer.scheme)]
    method = method.replace("channel", "group") if module.group_size else method
    getattr(library.AscendV1Saver, method)(saver, layer.module, module)
    return written


def save_by_old_modelslim(layer: Layer) -> list[tuple[str, str, Any]]:
    """Its first interface, which alone writes two levels of scales, and writes either version."""
    library = load("msmodelslim.pytorch.llm_ptq.llm_ptq_tools.save.complex_quantifier")
    saver = library.ComplexQuantifier(
        SimpleNamespace(pdmix=False),
        [],
        getattr(torch, layer.dtype),
        None,
        layer.scheme.packer == "modelslim",
    )
    scales, offsets = tensor(layer.scales), tensor(layer.zeros)
    if layer.scheme.scales == "two-level":
        scales = [tensor(layer.row_scales), tensor(layer.scales / layer.row_scales)]
        offsets = [0 * level for level in scales]
    saver.get_param_from_quantizer = lambda _: (tensor(layer.codes), tensor(layer.original), scales, offsets)
    scale, offset = map(tensor, layer.static_input())
    module = SimpleNamespace(
        quant_weight=SimpleNamespace(is_enable=True),
        quant_input=SimpleNamespace(input_scale=scale, input_offset=offset),
        cfg=SimpleNamespace(group_size=layer.scheme.block[1]),
        bias=None if layer.bias is None else tensor(layer.bias),
    )
    kind = library.QuantType(modelslim_type(layer.scheme))
    return list(saver.generate_weight_of_linear_module(layer.module, module, kind))


def modelslim(layer: Layer, model: QuantizedModel) -> Packed:
    old = layer.scheme.packer == "modelslim-old" or layer.scheme.scales == "two-level"
    written = (save_by_old_modelslim if old else save_by_new_modelslim)(layer)
    description = model.description()
    if wrong := [name for name, kind, _ in written if description[name] != kind]:
        raise SystemExit(f"ModelSlim describes {wrong[0]} otherwise")
    return {name: value for name, kind, value in written if kind != "FLOAT"}, modelslim_weights(layer)


REAL_PACKERS: dict[str, Callable[[Layer, QuantizedModel], Packed]] = {
    "ct": compressed_tensors,
    "fp8": fp8,
    "auto-fp8": fp8,
    "gpt-oss": gpt_oss,
    "awq": awq,
    "auto-gptq": auto_gptq,
    "gptq-v1": gptq_model,
    "gptq-v2": gptq_model,
    "modelslim": modelslim,
    "modelslim-old": modelslim,
}


# ---- Whole models ----


def add_bias(network: Any, name: str, bias: Any) -> None:
    module = network.get_submodule(name)
    if not isinstance(module, torch.nn.Linear):
        norm = load("msmodelslim.ir.norm_bias").RMSNormBias(len(bias), module.variance_epsilon)
        norm.weight = module.weight
        network.set_submodule(name, module := norm)
    module.bias = torch.nn.Parameter(bias)


def round_inputs(rows: Any, layer: Layer) -> Any:
    if layer.scheme.inputs == "mxfp8":
        blocks = rows.unflatten(-1, (-1, 32))
        scale = (
            (blocks.abs().amax(-1, keepdim=True).double() / 448).log2().ceil().clamp(min=-127).exp2().float()
        )
        return ((blocks / scale).to(torch.float8_e4m3fn).float() * scale).flatten(-2)
    if layer.scheme.inputs == "static":
        scale, zero = map(tensor, layer.static_input())
    elif layer.scheme.inputs == "int8":
        scale, zero = rows.abs().amax(-1, keepdim=True) / 127, 0
    else:
        return rows
    return ((rows / scale + zero).round().clamp(-128, 127) - zero) * scale


def rounding_products(model: QuantizedModel, weights: Tensors) -> Any:
    """transformers renames and fuses experts, so a product's layer is known by its first row of weights."""
    layers = {values[0].tobytes(): model.layers[name] for name, values in weights.items()}
    multiply = torch.nn.functional.linear

    def product(rows: Any, weight: Any, bias: Any = None) -> Any:
        layer = layers.get(weight[0].detach().numpy().tobytes())
        return multiply(round_inputs(rows, layer) if layer else rows, weight, bias)

    return unittest.mock.patch("torch.nn.functional.linear", product)


def score(model: QuantizedModel, weights: Tensors) -> list[float]:
    """In float32, with inputs rounded as the schemes say."""
    tensors = model.floats | {
        name: values.swapaxes(1, 2) if model.layers[name].scheme.packer == "gpt-oss" else values
        for name, values in weights.items()
    }
    added = {name: tensors.pop(name) for name in tensors.keys() - model.base.tensors().keys()}
    with tempfile.TemporaryDirectory() as folder:
        dataclasses.replace(model.base, config=model.base.config | {"dtype": "float32"}).write(
            pathlib.Path(folder), tensors
        )
        network = transformers.AutoModelForCausalLM.from_pretrained(
            folder, attn_implementation="eager", experts_implementation="eager"
        )
    for name, bias in added.items():
        add_bias(network, name.removesuffix(".bias"), tensor(bias))
    tokens = torch.tensor(model.prompt())
    with rounding_products(model, weights):
        logprobs = network(tokens[None], use_cache=False).logits[0].double().log_softmax(-1)
    return [round(logprobs[i, token].item(), 5) for i, token in enumerate(tokens[1:])]


def record(name: str, model: QuantizedModel) -> dict[str, Any]:
    packed: Stored = {}
    weights: Tensors = {}
    for layer in model.layers.values():
        state, values = REAL_PACKERS[layer.scheme.packer](layer, model)
        packed |= {key: as_stored(value) for key, value in state.items()}
        weights[layer.name] = values.detach().float().numpy()
    ours = model.packed()
    differing = [
        key
        for key in packed | ours
        if key not in packed or key not in ours or digest({key: packed[key]}) != digest({key: ours[key]})
    ]
    print(
        f"{name}: {len(packed)} tensors, of which tiny_quantized.py has {len(differing)} otherwise",
        *differing[:3],
    )
    return {"packed": digest(packed), "weights": weights_digest(weights), "logprobs": score(model, weights)}


def main() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in LIBRARIES)
    entries = {name: record(name, model) for name, model in MODELS.items()}
    make_references.save(
        "tiny_quantized.json", {"made_with": f"tools/quantized_references.py, {versions}"} | entries
    )


if __name__ == "__main__":
    main()
