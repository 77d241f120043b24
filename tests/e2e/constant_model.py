"""A real checkpoint whose logits are the same after any text, so that a test can work out its replies."""

import numpy as np
import tokenizers
from serving import END_TOKEN, WIDTH, tiny_model, write_head_only
from tiny_models import byte_tokenizer

START_TOKEN = 1
A, B, C, D = b"abcd"

LOGITS = np.full(256, -30, np.float32)
LOGITS[[A, B, C, D]] = 3, 2.5, 1.75, 1  # probabilities of 0.49, 0.30, 0.14 and 0.07


def write(folder):
    """Its tokens are bytes, but for <s> and </s>. Text and chats both start with <s>."""
    write_head_only(folder, np.ones((256, WIDTH), np.float32), np.repeat(LOGITS[:, None] / WIDTH, WIDTH, 1))
    special = {START_TOKEN: "<s>", END_TOKEN: "</s>"}
    names = {special.get(byte, name): byte for name, byte in byte_tokenizer()["model"]["vocab"].items()}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(names, []))
    tokenizer.add_special_tokens(list(special.values()))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", START_TOKEN)]
    )
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text("<s>{% for m in messages %}{{ m.content }}{% endfor %}")
    return tiny_model(folder, None, vocab_size=256, rms_norm_eps=1e-12)
