"""Wrong arguments get an exception that names them, and leave the Engine as it was."""

import contextlib
import copy
import os
import pickle
import pty
import re

import numpy as np
import pytest
import updraft
from engine_kit import GREEDY, SMALL, output_of, script, wait_for_load
from serving import CONTEXT, ENDLESS, VOCAB_SIZE, tiny_model
from updraft import InvalidArgumentError as Invalid
from updraft import UnsupportedError as Unsupported
from updraft import _prompts, _sampling


@pytest.fixture(scope="module")
def engine(tiny_folder):
    with updraft.Engine(model_path=tiny_folder, **SMALL) as opened:
        yield opened


@pytest.mark.parametrize(
    ("sampling", "kind", "message"),
    [
        ({"max_new_tokens": 2**32 + 1}, Invalid, "max_new_tokens must be from"),
        ({"max_new_tokens": -1}, Invalid, "max_new_tokens is -1"),
        ({"max_new_tokens": 1.5}, TypeError, "max_new_tokens must be an integer"),
        ({"n": True}, TypeError, "n must be an integer, not bool"),
        ({"n": 0}, Invalid, "n is 0"),
        ({"n": 129}, Invalid, "n is 129"),
        ({"sampling_seed": 2**63}, Invalid, "sampling_seed must be from"),
        ({"temperature": "0"}, TypeError, "temperature must be a number, not str"),
        ({"temperature": float("nan")}, Invalid, "temperature must be a finite"),
        ({"temperature": 10**400}, Invalid, "temperature must be a finite"),
        ({"top_p": 0}, Invalid, "top_p is 0"),
        ({"ignore_eos": "no"}, TypeError, "ignore_eos must be True or False"),
        ({"stop": [1]}, TypeError, "each stop must be a string"),
        ({"stop": "\ud800"}, Invalid, "stop has a lone surrogate"),
        ({"stop_token_ids": [2**32 + 5]}, Invalid, "stop_token_ids[0] must be from"),
        ({"stop_token_ids": b"abcd"}, TypeError, "stop_token_ids must be a list"),
        ({"stop_token_ids": [VOCAB_SIZE]}, Invalid, "stop_token_ids holds token id"),
        ({"logit_bias": {2**32 + 5: 1}}, Invalid, "a key of logit_bias must be from"),
        ({"logit_bias": {"²": 1}}, Invalid, "which is not a token id"),
        ({"json_schema": {"a": object()}}, Invalid, "json_schema cannot be written as JSON"),
        ({"json_schema": int}, TypeError, "json_schema must be a dict or a string"),
        ({"regex": "("}, Invalid, "regex"),
        ({"beam_width": 2}, Unsupported, "beam_width asks for beam search"),
        ({"max_tokens": 1}, Invalid, "'max_tokens'; use max_new_tokens"),
        ({"temprature": 1}, Invalid, "'temprature'; use temperature"),
        (0.5, TypeError, "sampling_params must be a dict"),
    ],
)
def test_sampling_params(engine, sampling, kind, message):
    with pytest.raises(kind, match=re.escape(message)):
        engine.generate("a", sampling)


@pytest.mark.parametrize(
    ("arguments", "kind", "message"),
    [
        ({}, Invalid, "give either prompt or input_ids"),
        ({"prompt": "a", "input_ids": [1]}, Invalid, "give either"),
        ({"prompt": ""}, Invalid, "prompt is empty"),
        ({"prompt": b"a"}, TypeError, "prompt must be a string, not bytes"),
        ({"prompt": [1, 2]}, TypeError, "give token ids as input_ids"),
        ({"prompt": [{"role": "user"}]}, TypeError, "apply_chat_template"),
        ({"prompt": ["a", None]}, TypeError, "not None (at index 1 of the batch)"),
        ({"input_ids": []}, Invalid, "prompt is empty"),
        ({"input_ids": {5, 6}}, TypeError, "input_ids must be a list"),
        ({"input_ids": [1, True]}, TypeError, "input_ids[1] must be an integer"),
        ({"input_ids": np.array([2**32 + 5])}, Invalid, "input_ids[0] must be from"),
        ({"input_ids": [[1], [-1]]}, Invalid, "input_ids[0] is -1, but must be 0 or more (at index 1"),
        ({"input_ids": [5] * CONTEXT}, Invalid, str(CONTEXT)),
        ({"prompt": ["a", "b"], "sampling_params": [{}]}, Invalid, "sampling_params has 1 items"),
        ({"prompt": "a", "image_data": b"x"}, updraft.UpdraftError, "text"),
        ({"prompt": "a", "lora_path": ["mine"]}, Unsupported, "lora_path asks for a LoRA adapter"),
        ({"prompt": "a", "return_hidden_states": True}, Unsupported, "hidden states"),
        ({"prompt": "a", "custom_logit_processor": '{"callable": "80"}'}, Unsupported, "runs no Python"),
        ({"prompt": "a", "routed_dp_rank": 1}, Invalid, "routed_dp_rank is 1"),
        ({"prompt": "a", "temperature": 0}, TypeError, "unexpected keyword argument 'temperature'"),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_generate(engine, arguments, kind, message, stream):
    with pytest.raises(kind, match=re.escape(message)):
        engine.generate(**arguments, stream=stream)


def test_any_value_anywhere_works_or_raises_one_of_ours(engine):
    loop = []
    loop.append(loop)
    odd = [object(), -1, 2**70, 1e99, "", "\0", b"\xff", [], [[]], [None], [[None]], {}, {None: None}, loop]
    odd += [np.zeros((1, 1)), np.zeros(2), True]
    for value in odd:
        calls = [{name: value} for name in _prompts.ARGUMENTS]
        calls += [{"sampling_params": {"max_new_tokens": 1, name: value}} for name in _sampling.READERS]
        for arguments in [*calls, {"prompt": None, "input_ids": value}]:
            try:
                engine.generate(**{"prompt": "a", "sampling_params": {"max_new_tokens": 1}} | arguments)
            except (TypeError, updraft.UpdraftError) as error:
                assert isinstance(error, updraft.UpdraftError) or " must be " in str(error), arguments
        for method in (engine.tokenize, engine.detokenize, engine.apply_chat_template, engine.abort_request):
            with contextlib.suppress(TypeError, updraft.UpdraftError):
                method(value)
    assert len(engine.generate("a", GREEDY)["output_ids"]) == GREEDY["max_new_tokens"]


def test_a_bad_prompt_ends_its_whole_batch_at_once(engine):
    with pytest.raises(Invalid, match=r"holds token id .* \(at index 2 of the batch\)"):
        engine.generate(input_ids=[[5], [6], [VOCAB_SIZE]], sampling_params=ENDLESS)
    wait_for_load(engine, 0)


def test_an_empty_batch(engine):
    assert engine.generate([], [], progress=True) == list(engine.generate([], stream=True)) == []


@pytest.mark.parametrize(
    ("messages", "options", "message"),
    [
        ("Hi", {}, "messages must be a list"),
        (["Hi"], {}, r"messages\[0\] must be an object with a role"),
        ([{"role": "user", "content": [{"type": "text", "text": "a"}]}], {}, "template reads no parts"),
        ([{"role": "user", "content": "a"}], {"tools": 1}, "tools must be a list"),
        ([{"role": "user", "content": "a"}], {"tokenize": False}, "tokenize is not taken"),
    ],
)
def test_conversations(engine, messages, options, message):
    with pytest.raises(Invalid, match=message):
        engine.apply_chat_template(messages, **options)


def test_the_rest_of_sglangs_engine_is_refused(engine):
    for name in ("encode", "async_score", "load_lora_adapter", "update_weights_from_disk", "start_profile"):
        with pytest.raises(Unsupported, match=f"Engine.{name} is not supported: "):
            getattr(engine, name)("a")
    assert not hasattr(engine, "tokenizer_manager")
    for duplicate in (copy.copy, pickle.dumps):
        with pytest.raises(TypeError, match="cannot be copied or pickled"):
            duplicate(engine)


# ---- Flags ----


@pytest.mark.parametrize(
    ("flags", "kind", "message"),
    [
        ({"model_path": None}, Invalid, "--model-path is required"),
        ({"model_path": "/no/such/folder"}, FileNotFoundError, "does not exist"),
        ({"model_path": "a\0b"}, Invalid, "model_path must have no NUL"),
        ({"tp_sise": 2}, Invalid, "tp-size"),
        ({"threads": 2**64 + 1}, Invalid, "--threads"),
        ({"threads": object()}, TypeError, "threads must be"),
        ({"enable_lora": True}, Unsupported, "--enable-lora is refused"),
        ({"server_args": 1}, Unsupported, "give the flags as keywords"),
        ({"allowed_media": ["a"]}, Unsupported, "allowed_media_domains is refused"),
    ],
)
def test_wrong_flags(tiny_folder, flags, kind, message):
    with pytest.raises(kind, match=message):
        updraft.Engine(**{"model_path": tiny_folder, **SMALL} | flags)


def test_flags_of_every_type(tmp_path):
    folder = tmp_path / os.fsdecode(b"a model \xc3\xa9 \xff")
    folder.mkdir()
    flags = {
        "context_length": 100,
        "mem_fraction_static": 0.25,
        "allow_auto_truncate": True,
        "enable_lora": False,
        "revision": None,
        "json_model_override_args": {"rms_norm_eps": 0.5},
        "dtype": "float32",
    }
    spelt = {"max_total_tokens": 1024.0, "cuda_graph_bs": (1, np.int8(2)), "page_size": np.int64(32)}
    with updraft.Engine(model=tiny_model(folder, None, vocab_size=256), **SMALL, **flags, **spelt) as engine:
        expected = flags | {"max_total_num_tokens": 1024, "cuda_graph_bs": ["1", "2"], "page_size": 32}
        assert {name: engine.get_server_info()[name] for name in expected} == expected
        assert engine.generate(input_ids=[5] * 200, sampling_params=GREEDY)["text"] == ""
        with pytest.raises(Invalid, match="no tokenizer"):
            engine.generate("a")


# ---- What a user sees ----


def test_a_batch_shows_its_progress_only_on_a_terminal(engine, monkeypatch, capsys):
    engine.generate(["a", "b"], GREEDY)
    assert capsys.readouterr() == ("", "")
    reader, writer = pty.openpty()
    with open(reader, "rb", 0) as screen, open(writer, "w") as terminal, monkeypatch.context() as patch:
        patch.setattr("sys.stderr", terminal)
        engine.generate("a", GREEDY)
        engine.generate(["a", "b", "c"], GREEDY, progress=False)
        engine.generate(["a", "b"], GREEDY | {"n": 2})
        first, *_, last = screen.readline().decode().strip().split("\r")
    assert first.startswith("[--------------------] 0/4 replies")
    assert re.fullmatch(r"\[#{20}\] 4/4 replies, \d+:\d\d, \d+ tokens/s", last)


def test_importing_is_light_and_needs_no_other_package(tiny_folder):
    code = """
        import sys
        before = set(sys.modules)
        import updraft
        print("ctypes" in sys.modules)
        updraft.Engine(sys.argv[1], load_format="dummy").generate("a", {"max_new_tokens": 1})
        print(*{name.partition(".")[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)
    """
    with script(code, tiny_folder) as process:
        assert output_of(process) == ["False", "updraft"]
