"""Vision models' files, and their encoders among the engine's other features."""

import concurrent.futures
import dataclasses
import json
import math
import re
import subprocess

import numpy as np
import pytest
import tiny_quantized
from ascend_kit import on_npu
from card_kit import BOUND
from harness import failure, run, serve, tool
from rank_kit import needs_mpi
from serving import post, refusal, wait_for_load
from test_vision_accuracy import gaps
from tiny_models import round_values
from tiny_pictures import CASES, IMAGE, Case, scoring_request, text_logprobs
from tiny_vision import FULL_SIZE, MODELS

OCR, QWEN, MOE = (MODELS[name] for name in ("deepseek_ocr", "qwen3_vl", "qwen3_vl_moe"))
GREEDY = {"temperature": 0, "max_new_tokens": 12, "ignore_eos": True}
SMALL_CASES = {"deepseek_ocr": "ocr-tiny", "qwen3_vl": "qwen-video", "qwen3_vl_moe": "qwen-moe"}


def changed(values, path, value):
    """A copy with another value at a path such as "a/b"."""
    key, _, rest = path.partition("/")
    return values | {key: changed(values.get(key, {}), rest, value) if rest else value}


def with_key(model, path, value):
    """The path starts with a file's name."""
    files = changed(model.files | {"config.json": model.config}, path, value)
    return dataclasses.replace(model, config=files.pop("config.json"), files=files)


def answer(server, case, **fields):
    body = case.request() | {"sampling_params": GREEDY, "return_logprob": True} | fields
    return server.call("/generate", body)["meta_info"]["output_token_logprobs"]


def served_answer(folder, case, *flags):
    with serve(folder, *flags) as server:
        return answer(server, case)


def prompt_logprobs(folder, case, *flags):
    with serve(folder, *flags) as server:
        return np.array(text_logprobs(server.call("/generate", scoring_request(case))))


def encoded_pictures(server):
    with server.open("/metrics") as response:
        return sum(
            map(float, re.findall(r"^\S*encoded_pictures\S* (\S+)", response.read().decode(), re.MULTILINE))
        )


def load_failure(folder, *flags):
    return failure(run("generate", "--model-path", folder, "--prompt", "a", *flags))


# ---- Files ----


@pytest.mark.parametrize(
    ("name", "tensors", "parameters"),
    [
        ("deepseek_ocr-full", 2710, 3_336_106_240),
        ("qwen3_vl-2b-full", 625, 2_127_532_032),
        ("qwen3_vl_moe-30b-full", 882, 31_070_754_032),
    ],
)
def test_a_full_size_checkpoint_is_wired(tmp_path, name, tensors, parameters):
    """Every tensor's name and shape is checked before memory is, and without a warning."""
    shapes = FULL_SIZE[name].shapes()
    assert (len(shapes), sum(map(math.prod, shapes.values()))) == (tensors, parameters)
    folder = FULL_SIZE[name].write(tmp_path, hollow=True)
    result = run("generate", "--model-path", folder, "--prompt", "a", "--max-total-tokens", 1 << 30)
    assert "out of memory: the model needs" in failure(result)
    assert len(result.stderr.splitlines()) == 1


@pytest.mark.parametrize(
    ("model", "path", "value", "complaint"),
    [
        (QWEN, "config.json/vision_config/hidden_act", "relu", "vision_config.hidden_act is"),
        (QWEN, "config.json/vision_config/in_channels", 4, "vision_config.in_channels is 4"),
        (QWEN, "config.json/vision_config/num_heads", 3, "must divide hidden_size, 40"),
        (QWEN, "config.json/vision_config/num_heads", 4, "a head size that 4 divides, not 10"),
        (QWEN, "config.json/vision_config/num_position_embeddings", 50, "must be a square"),
        (QWEN, "config.json/vision_config/out_hidden_size", 64, "hidden_size is 72"),
        (QWEN, "config.json/vision_config/deepstack_visual_indexes", [1, 0], "ascending"),
        (QWEN, "config.json/vision_config/deepstack_visual_indexes", [0, 1, 2, 3], "at most 3"),
        (QWEN, "config.json/vision_config/deepstack_visual_indexes", [4], "from 0 to 3"),
        (QWEN, "config.json/vision_config/rope_parameters/rope_theta", 5, "rope_theta is 5"),
        (QWEN, "config.json/vision_config", [], "must be an object"),
        (QWEN, "config.json/image_token_id", 263, "image_token_id is 263"),
        (QWEN, "config.json/text_config/rope_scaling/mrope_interleaved", False, "always interleaved"),
        (QWEN, "config.json/text_config/rope_scaling/mrope_section", [8, 8], "three counts"),
        (QWEN, "preprocessor_config.json/patch_size", 14, "preprocessor_config.json: patch_size is 14"),
        (QWEN, "preprocessor_config.json/resample", 2, "supports only 3"),
        (QWEN, "preprocessor_config.json/image_std", [1, 0, 1], "image_std is"),
        (QWEN, "video_preprocessor_config.json/min_pixels", 1 << 20, "is above the greatest"),
        (
            QWEN,
            "processor_config.json/image_processor/do_resize",
            False,
            "image_processor.do_resize is false",
        ),
        (OCR, "config.json/tile_tag", "1D", "tile_tag is"),
        (OCR, "config.json/vision_config/model_name", "deepencoderv2", "vision_config.model_name is"),
        (OCR, "config.json/vision_config/width/sam_vit_b/downsample_channels", [22, 44], "CLIP's, 42"),
        (OCR, "config.json/projector_config/projector_type", "mlp_gelu", "projector_type is"),
        (OCR, "config.json/projector_config/input_dim", 896, "twice CLIP's width is 84"),
        (OCR, "config.json/image_token_index", None, "128815, is not in the vocabulary"),
        (OCR, "processor_config.json/downsample_ratio", 2, "downsample_ratio is 2"),
    ],
)
def test_a_key_is_refused_by_name(tmp_path, model, path, value, complaint):
    folder = with_key(model, path, value).write_configs(tmp_path)
    assert complaint in failure(
        subprocess.run([tool("show_config"), folder], capture_output=True, encoding="utf-8")
    )


def test_unknown_keys_are_named(tmp_path):
    model = with_key(with_key(QWEN, "config.json/vision_config/glow", 1), "preprocessor_config.json/blur", 1)
    result = subprocess.run(
        [tool("show_config"), model.write_configs(tmp_path)], capture_output=True, encoding="utf-8"
    )
    assert re.findall("ignoring unknown keys: (.*)", result.stderr) == ["vision_config.glow", "blur"]


@pytest.mark.parametrize(
    ("model", "path", "value", "complaint"),
    [
        (QWEN, "vision_config/depth", 5, "tensor model.visual.blocks.4.norm1.weight is missing"),
        (
            QWEN,
            "vision_config/deepstack_visual_indexes",
            [0, 1],
            "holds tensor model.visual.deepstack_merger_list.2",
        ),
        (
            QWEN,
            "vision_config/num_position_embeddings",
            64,
            "has shape [49, 40], but the config calls for [64, 40]",
        ),
        (QWEN, "tie_word_embeddings", False, "tensor lm_head.weight is missing"),
        (OCR, "vision_config/width/sam_vit_b/global_attn_indexes", [2], "blocks.1.attn.rel_pos_h"),
    ],
)
def test_tensors_must_fit_the_config(tmp_path, model, path, value, complaint):
    with_key(model, f"config.json/{path}", value).write_configs(model.write(tmp_path))
    assert complaint in load_failure(tmp_path)


def test_the_processor_s_settings_are_applied_from_either_file(tmp_path):
    case, settings = (
        CASES["qwen-rounded"],
        {"image_mean": [0.4, 0.5, 0.6], "size": {"longest_edge": 16384, "shortest_edge": 1}},
    )
    usual = served_answer(QWEN.write(tmp_path), case)
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(settings))
    own = served_answer(tmp_path, case)
    (tmp_path / "preprocessor_config.json").unlink()
    (tmp_path / "processor_config.json").write_text(json.dumps({"image_processor": settings}))
    assert served_answer(tmp_path, case) == own != usual


def test_an_override_may_be_nested_or_not(tmp_path):
    folder, case, flag = QWEN.write(tmp_path), CASES["qwen-rounded"], "--json-model-override-args"
    nested = served_answer(folder, case, flag, '{"text_config": {"rope_theta": 50}}')
    assert served_answer(folder, case, flag, '{"rope_theta": 50}') == nested != served_answer(folder, case)


# ---- Quantized text layers ----


@pytest.mark.parametrize("name", MODELS)
def test_quantized_at_load_and_saved(tmp_path, name):
    folder, case = MODELS[name].write(tmp_path / "floats"), CASES[SMALL_CASES[name]]
    at_load = prompt_logprobs(folder, case, "--quantization", "w8a8_int8")
    assert 0 < np.abs(at_load - prompt_logprobs(folder, case)).mean() < 0.05
    result = run(
        "quantize", "--model-path", folder, "--quantization", "w8a8_int8", "--output", tmp_path / "saved"
    )
    assert result.returncode == 0, result.stderr
    assert list(prompt_logprobs(tmp_path / "saved", case)) == list(at_load)


def test_fp8_with_transposed_experts(tmp_path):
    """As Qwen publishes it, against the floats that it stands for."""
    scheme = tiny_quantized.Scheme("fp8", floats=True, block=(16, 16), scales="float32")
    coded, plain = {}, {}
    for name, shape in MOE.shapes().items():
        values = round_values(MOE.tensor(name, shape), MOE.dtype)
        if name.removesuffix(".weight").endswith("_proj"):
            layer = tiny_quantized.quantize(name, values, scheme, None, MOE.dtype)
            coded |= tiny_quantized.PACKERS["fp8"](layer)
            values = layer.weights()
        plain[name] = tiny_quantized.stored(values, "float32")
    method = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [16, 16]}
    with_key(MOE, "config.json/quantization_config", method).write_configs(tmp_path / "fp8")
    (tmp_path / "fp8/model.safetensors").write_bytes(tiny_quantized.encode(plain | coded))
    (MOE.write_configs(tmp_path / "plain") / "model.safetensors").write_bytes(tiny_quantized.encode(plain))
    scores = [prompt_logprobs(tmp_path / kind, CASES["qwen-moe"]) for kind in ("fp8", "plain")]
    assert np.abs(scores[0] - scores[1]).mean() <= 0.02


# ---- The engine ----

EAGLE3 = {"architectures": ["LlamaForCausalLMEagle3"], "num_hidden_layers": 1, "num_attention_heads": 2}


def test_drafts_change_nothing(tmp_path):
    folder, case = QWEN.write(tmp_path / "target"), CASES["qwen-video"]
    sizes = {key: QWEN.decoder[key] for key in ("vocab_size", "hidden_size", "intermediate_size")}
    (tmp_path / "config.json").write_text(json.dumps(EAGLE3 | sizes | {"num_key_value_heads": 2}))
    plain = served_answer(folder, case)
    for algorithm, path, *more in [
        ("STANDALONE", folder),
        ("EAGLE3", tmp_path, "--speculative-draft-load-format", "dummy"),
    ]:
        flags = (
            "--speculative-algorithm",
            algorithm,
            "--speculative-draft-model-path",
            path,
            "--speculative-fixed-tree",
        )
        with serve(folder, *flags, *more) as server:
            reply = server.call(
                "/generate", case.request() | {"sampling_params": GREEDY, "return_logprob": True}
            )
        assert reply["meta_info"]["spec_verify_ct"] > 0
        assert reply["meta_info"]["output_token_logprobs"] == plain


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("qwen3_vl", ("--pp-size", 3)),
        ("qwen3_vl", ("--dp-size", 2, "--load-balance-method", "round_robin")),
        ("qwen3_vl_moe", ("--tp", 2, "--dp-size", 2, "--enable-dp-attention", "--mm-enable-dp-encoder")),
        ("qwen3_vl", ("--tp", 2, "--pp-size", 2, "--mm-enable-dp-encoder")),
    ],
    ids=str,
)
@needs_mpi
def test_ranks_change_nothing(tmp_path, name, flags):
    folder, case = MODELS[name].write(tmp_path), CASES[SMALL_CASES[name]]
    with (
        serve(folder, *flags, "--disable-radix-cache") as server,
        concurrent.futures.ThreadPoolExecutor(3) as clients,
    ):
        answers = list(clients.map(lambda _: answer(server, case), range(3)))
    assert answers == [served_answer(folder, case)] * 3


@needs_mpi
def test_ranks_share_the_tiles_of_a_page(tmp_path):
    case = Case("deepseek_ocr", "<image>?", [(641, 330)])
    folder = OCR.write(tmp_path)
    assert served_answer(folder, case, "--tp", 3, "--mm-enable-dp-encoder") == served_answer(folder, case)


def test_features_outlast_another_prefix_but_not_a_flush_or_a_salt(tmp_path):
    first, second = (Case("qwen3_vl", text + IMAGE, [(96, 96)]) for text in ("What is ", "Where is "))
    with serve(QWEN.write(tmp_path), "--enable-metrics") as server:
        answer(server, first)
        shared = answer(server, second)
        assert encoded_pictures(server) == 1
        assert answer(server, second, cache_salt="another tenant") == shared
        assert encoded_pictures(server) == 2
        assert server.open("/flush_cache", b"").status == 200
        assert answer(server, second) == shared
        assert encoded_pictures(server) == 3


def test_text_passes_a_picture_and_an_abort_ends_its_encoding(tmp_path):
    """The picture has 65,536 patches, and would take many minutes."""
    model = with_key(QWEN, "preprocessor_config.json/max_pixels", 1 << 24)
    model = with_key(
        with_key(model, "config.json/vision_config/depth", 64),
        "config.json/text_config/max_position_embeddings",
        17000,
    )
    vast = Case("qwen3_vl", IMAGE, [(64, 64)], {"min_pixels": 1 << 24})
    with serve(model.write_configs(tmp_path), "--load-format", "dummy", "--enable-metrics") as server:
        with post(server, "/generate", vast.request() | {"sampling_params": GREEDY}):
            wait_for_load(server, running=0, waiting=1)
            assert server.generate("Meanwhile", **GREEDY)["meta_info"]["completion_tokens"] == 12
            assert encoded_pictures(server) == 0
        wait_for_load(server, running=0)
        answer(server, CASES["qwen-rounded"])
        assert encoded_pictures(server) == 1


# ---- On a card ----


def test_an_encoder_that_fails_its_self_test_runs_on_the_cpu(tmp_path):
    with on_npu(QWEN.write(tmp_path), fault="aclnnGeluV2:wrong") as server:
        assert "on the CPU: the whole image encoder" in server.log()
        assert re.search("loaded the image encoder .* on cpu", server.log())
        assert gaps(server, "qwen-rounded").mean() <= BOUND


def test_a_failure_of_the_encoder_stays_with_its_request(tmp_path):
    with on_npu(QWEN.write(tmp_path)) as server:
        pass
    fault = f"aclnnGeluV2:refuse-once:{server.counts['aclnnGeluV2'] + 2}"
    with on_npu(tmp_path, fault=fault) as server:
        assert "the image encoder" in refusal(server, "/generate", CASES["qwen-rounded"].request(), 500)
        assert gaps(server, "qwen-rounded").mean() <= BOUND
