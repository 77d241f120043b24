"""The models that the comparison runs, each as one GGUF file that every server loads."""

import pathlib
import subprocess
import sys
from dataclasses import dataclass

import random_models
from huggingface_hub import snapshot_download

HUB_IDS = {
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "granite": "ibm-granite/granite-3.1-1b-a400m-instruct",
}
TITLES = {
    "smollm2": "SmolLM2",
    "granite": "Granite",
    "qwen3-0.6b": "Qwen3-0.6B",
    "qwen3-8b": "Qwen3-8B",
    "qwen3-30b-a3b": "Qwen3-30B-A3B",
}


@dataclass(frozen=True)
class Case:
    model: str
    weights: str
    scenarios: str

    @property
    def name(self) -> str:
        return f"{self.model}-{self.weights}"

    @property
    def title(self) -> str:
        return f"{TITLES[self.model]} {self.weights}"


CASES = [
    Case("smollm2", "bf16", "one verify users long start alone"),
    Case("smollm2", "Q8_0", "one verify users long"),
    Case("smollm2", "Q4_0", "one verify users long"),
    Case("granite", "bf16", "one users start"),
    Case("granite", "Q8_0", "one users long start"),
    Case("granite", "Q4_0", "one users start"),
    Case("qwen3-0.6b", "bf16", "one verify"),
    Case("qwen3-0.6b", "Q8_0", "one verify"),
    Case("qwen3-0.6b", "Q4_0", "one verify"),
    Case("qwen3-8b", "Q4_0", "one verify"),
    Case("qwen3-30b-a3b", "bf16", "one"),
    Case("qwen3-30b-a3b", "Q8_0", "one"),
    Case("qwen3-30b-a3b", "Q4_0", "one"),
]


def model_file(
    model: str, weights: str, folder: pathlib.Path, llama_cpp: pathlib.Path | None
) -> pathlib.Path:
    """Makes the file if the folder lacks it: a trained model with llama.cpp's converter and quantizer."""
    path = folder / f"{model}-{weights}.gguf"
    partial = path.with_suffix(".partial")
    if path.exists():
        return path
    folder.mkdir(parents=True, exist_ok=True)
    command: list[str | pathlib.Path] = []
    if model in random_models.SHAPES:
        random_models.write(partial, random_models.SHAPES[model], weights)
    elif not llama_cpp:
        raise SystemExit(f"{path} is missing, and making it needs --llama-cpp")
    elif weights == "bf16":
        source = snapshot_download(HUB_IDS[model], allow_patterns=["*.json", "*.safetensors", "*.txt"])
        command = [sys.executable, llama_cpp / "convert_hf_to_gguf.py", source]
        command += ["--outtype", "bf16", "--outfile", partial]
    else:
        whole = model_file(model, "bf16", folder, llama_cpp)
        command = [llama_cpp / "build/bin/llama-quantize", whole, partial, weights]
    if command:
        subprocess.run(command, stdout=sys.stderr, check=True)
    return partial.rename(path)
