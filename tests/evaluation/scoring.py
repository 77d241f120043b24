"""Runs lm-evaluation-harness on tasks/, whose questions a model wrote and labelled.

As a program, it records what transformers scores in float32, which needs PyTorch:

    pip install -r tools/requirements.txt lm_eval==0.4.13 accelerate
    PYTHONPATH=tests/e2e python tests/evaluation/scoring.py
"""

import importlib.metadata
import json
import os

import lm_eval
import lm_eval.tasks
from harness import ROOT, SMOLLM2

REFERENCE = ROOT / "tests" / "reference" / "lm_eval.json"


def evaluate(kind, arguments, chat=False):
    """Each task's metrics, and for each request its loglikelihood or its text."""
    os.chdir(ROOT)  # where the tasks' paths start
    manager = lm_eval.tasks.TaskManager(include_path="tests/evaluation/tasks", include_defaults=False)
    run = lm_eval.simple_evaluate(
        model=kind,
        model_args=arguments,
        tasks=["updraft_answers" if chat else "updraft"],
        task_manager=manager,
        apply_chat_template=chat,
        bootstrap_iters=0,
    )
    return {
        task: {
            "metrics": {
                name.split(",")[0]: float(value)
                for name, value in run["results"][task].items()
                if "," in name and "stderr" not in name
            },
            "replies": [
                reply[0] if isinstance(reply, tuple) else reply
                for sample in samples
                for (reply,) in sample["resps"]
            ],
        }
        for task, samples in run["samples"].items()
    }


if __name__ == "__main__":
    model = {"pretrained": SMOLLM2, "dtype": "float32", "device": "cpu"}
    versions = (f"{name} {importlib.metadata.version(name)}" for name in ["lm_eval", "transformers", "torch"])
    entries = {
        "made_with": ", ".join(["tests/evaluation/scoring.py", *versions]),
        "plain": evaluate("hf", model),
        "chat": evaluate("hf", model, chat=True),
    }
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items())
    REFERENCE.write_text("{\n" + ",\n".join(lines) + "\n}\n")
