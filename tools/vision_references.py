"""Records what other implementations compute from image files, in tests/reference/tiny_vision.json.

    pip install -r tools/requirements.txt
    pip install --no-deps sglang==0.5.5
    python tools/vision_references.py

Qwen3-VL is run by transformers. DeepSeek-OCR's processor and encoder are those of SGLang's package, and its
decoder is run by transformers as an equivalent model.
"""

import importlib.metadata
import importlib.util
import io
import pathlib
import re
import sys
import tempfile
import types
from typing import Any
from unittest import mock

import make_references
import numpy as np
import torch
import transformers
from PIL import Image
from tiny_models import TinyModel, round_values
from tiny_pictures import CASES, Case
from tiny_shapes import Config
from tiny_vision import FIRST_SPECIAL, MODELS, VisionModel

# The whole view's side, a side that it is first stretched to if that is at most 640, and tiling.
MODES = {
    "tiny": (512, 512, False),
    "small": (640, 640, False),
    "base": (1024, 1024, False),
    "large": (1280, 1280, False),
    "gundam": (1024, 640, True),
}
ENCODER_MODULES = ("sam_model", "vision_model", "projector", "image_newline", "view_seperator")


def sglang_module(path: str) -> Any:
    """Runs one file of the package. What it imports from the rest is for serving, and is not used here."""
    file = pathlib.Path(str(importlib.metadata.distribution("sglang").locate_file(f"sglang/srt/{path}")))
    imported = re.findall(r"^from (sglang\S*) import", file.read_text(), re.MULTILINE)
    spec = importlib.util.spec_from_file_location(path.removesuffix(".py").replace("/", "_"), file)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.modules |= {name: mock.MagicMock() for name in imported}
    with mock.patch.object(transformers.AutoProcessor, "register"):
        spec.loader.exec_module(module)
    return module


def stored_tensors(model: VisionModel, wanted: bool) -> dict[str, Any]:
    """DeepSeek-OCR's encoder, or else its decoder."""
    return {
        name: round_values(model.tensor(name, shape), model.dtype)
        for name, shape in model.shapes().items()
        if name.removeprefix("model.").startswith(ENCODER_MODULES) == wanted
    }


class DeepEncoder:
    """SGLang's modules at a model's sizes, which that code has as constants."""

    def __init__(self, model: VisionModel, dtype: Any) -> None:
        self.code = sglang_module("models/deepseek_ocr.py")
        self.processing = sglang_module("configs/deepseek_ocr.py")
        self.dtype = dtype
        sam, clip = (model.config["vision_config"]["width"][key] for key in ("sam_vit_b", "clip-l-14-224"))
        (middle, last), hidden = sam["downsample_channels"], model.config["hidden_size"]
        self.modules = torch.nn.Module()
        self.modules.sam_model = self.code.ImageEncoderViT(
            depth=sam["layers"],
            embed_dim=sam["width"],
            num_heads=sam["heads"],
            global_attn_indexes=sam["global_attn_indexes"],
            out_chans=middle // 2,
            norm_layer=lambda width: torch.nn.LayerNorm(width, eps=1e-6),
            use_rel_pos=True,
            window_size=14,
        )
        self.modules.sam_model.net_2 = torch.nn.Conv2d(
            middle // 2, middle, 3, stride=2, padding=1, bias=False
        )
        self.modules.sam_model.net_3 = torch.nn.Conv2d(middle, last, 3, stride=2, padding=1, bias=False)
        sizes = {"num_layers": clip["layers"], "num_attention_heads": clip["heads"]}
        sizes |= {"hidden_size": last, "ffn_hidden_size": 4 * last}
        self.modules.vision_model = self.code.VitModel(self.code.vit_model_cfg | sizes)
        self.modules.projector = self.code.MlpProjector(
            projector_type="linear", input_dim=2 * last, n_embed=hidden
        )
        self.modules.image_newline, self.modules.view_seperator = (
            torch.nn.Parameter(torch.empty(hidden)) for _ in range(2)
        )
        weights = {
            name.removeprefix("model."): torch.tensor(v) for name, v in stored_tensors(model, True).items()
        }
        missing, unexpected = self.modules.load_state_dict(weights, strict=False)
        assert (missing, unexpected) == (["vision_model.embeddings.position_ids"], [])
        self.modules.to(dtype).eval()

    def process(self, image: Image.Image, options: Config) -> tuple[int, list[Any]]:
        """The number of placeholders, and what the encoder takes."""
        base, size, tiled = MODES[options.get("image_mode", "gundam")]
        processor = types.SimpleNamespace(
            base_size=base,
            image_size=size,
            patch_size=16,
            downsample_ratio=4,
            image_transform=self.processing.ImageTransform(),
            image_token="<image>",
            encode=lambda *_, **__: [],
            **dict(zip(("bos_id", "eos_id", "pad_id", "image_token_id", "ignore_id"), range(5), strict=True)),
        )
        tiling = self.processing.dynamic_preprocess
        with mock.patch.object(tiling, "__defaults__", (2, options.get("max_tiles", 6), 640, False)):
            _, whole, tiles, _, grid, counts, _ = self.processing.DeepseekOCRProcessor.tokenize_with_images(
                processor, "<image>", [image], cropping=tiled
            )
        return counts[0], [whole[None].to(self.dtype), tiles[None].to(self.dtype), grid[None]]

    def encode(self, inputs: list[Any]) -> Any:
        """That code rounds tiles to bfloat16 whatever the model's type."""
        with mock.patch.object(torch, "bfloat16", self.dtype):
            return self.code.DeepseekOCRForCausalLM._pixel_values_to_embedding(self.modules, *inputs)[0]


def opened(files: list[bytes]) -> list[Image.Image]:
    return [Image.open(io.BytesIO(file)).convert("RGB") for file in files]


def run_ocr(model: VisionModel, case: Case, folder: pathlib.Path, dtype: Any) -> tuple[Any, Any]:
    tensors = stored_tensors(model, False)
    config = model.decoder | make_references.as_qwen2_moe(model.decoder, tensors)
    decoder_folder = TinyModel(model.name, config).write(folder / "decoder", tensors)
    decoder = make_references.load(transformers.AutoModelForCausalLM, decoder_folder, dtype)
    encoder = DeepEncoder(model, dtype)
    pictures = [encoder.process(image, case.options) for image in opened(case.images())]
    first, *rest = case.text.split("<image>")
    text = first + "".join(
        "<image>" * count + after for (count, _), after in zip(pictures, rest, strict=True)
    )
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"))
    tokens = torch.tensor(tokenizer.encode(text))
    rows = decoder.get_input_embeddings()(tokens)
    rows[tokens == model.config["image_token_index"]] = torch.cat(
        [encoder.encode(inputs) for _, inputs in pictures]
    )
    return tokens, decoder(inputs_embeds=rows[None], use_cache=False).logits[0]


def qwen_processor(folder: pathlib.Path) -> Any:
    return transformers.Qwen3VLProcessor(
        transformers.Qwen2VLImageProcessorPil.from_pretrained(folder),
        transformers.PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json")),
        transformers.Qwen3VLVideoProcessor.from_pretrained(folder),
    )


def run_qwen(_: VisionModel, case: Case, folder: pathlib.Path, dtype: Any) -> tuple[Any, Any]:
    media: Config = {"images": opened(case.images())} if case.sizes else {}
    if case.options:
        media["size"] = {
            "shortest_edge": case.options["min_pixels"],
            "longest_edge": case.options["max_pixels"],
        }
    if count := len(case.frame_sizes):
        timing = {"total_num_frames": count, "fps": case.fps, "frames_indices": list(range(count))}
        frames = np.stack([np.asarray(frame) for frame in opened(case.frames())])
        media |= {"videos": [frames], "video_metadata": [timing], "do_sample_frames": False}
    inputs = qwen_processor(folder)(text=[case.text], return_tensors="pt", **media)
    model = make_references.load(transformers.AutoModelForImageTextToText, folder, dtype)
    return inputs["input_ids"][0], model(**inputs, use_cache=False).logits[0]


def score(model: VisionModel, case: Case, folder: pathlib.Path, dtype: Any) -> tuple[int, list[float]]:
    """The prompt's length, and the logprob of each byte of its text but a first token."""
    with torch.no_grad():
        tokens, logits = (run_ocr if model.reads_documents else run_qwen)(model, case, folder, dtype)
    logprobs = logits[:-1].double().log_softmax(-1).gather(1, tokens[1:, None])[:, 0]
    return len(tokens), [round(value, 5) for value in logprobs[tokens[1:] < FIRST_SPECIAL].tolist()]


def main() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    entries: Config = {"fingerprints": {name: model.fingerprint() for name, model in MODELS.items()}}
    with tempfile.TemporaryDirectory() as scratch:
        folders = {name: model.write(pathlib.Path(scratch, name)) for name, model in MODELS.items()}
        for name, case in CASES.items():
            length, logprobs = score(MODELS[case.model], case, folders[case.model], torch.float32)
            gap = np.abs(
                np.subtract(score(MODELS[case.model], case, folders[case.model], torch.bfloat16)[1], logprobs)
            ).mean()
            print(f"{name}: {length} tokens; the same code in bfloat16 is {gap:.4f} away")
            entries[name] = {"prompt_tokens": length, "logprobs": logprobs}
    versions = f"transformers {transformers.__version__}, SGLang {importlib.metadata.version('sglang')}"
    made_with = f"tools/vision_references.py, {versions}, PyTorch {torch.__version__}"
    make_references.save("tiny_vision.json", {"made_with": made_with} | entries)


if __name__ == "__main__":
    main()
