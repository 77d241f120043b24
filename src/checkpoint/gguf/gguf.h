/* A GGUF model, presented as the files of a Hugging Face one would be: config, weights, tokenizer and chat
 * templates. docs/gguf.md gives the correspondence. */
#pragma once

#include "checkpoint/checkpoint.h"
#include "checkpoint/config.h"
#include "text/chat_template.h"
#include "text/tokenizer.h"

struct gguf;

/* Reads and checks the header of a file or, if it is one of a set of splits, of them all. */
struct gguf *gguf_open(const char *path, ud_error *error);
void gguf_close(struct gguf *gguf);

/* As model_config_load. */
bool gguf_read_config(const struct gguf *gguf, struct model_config *config, json_t *overrides,
                      const struct logger *logger, ud_error *error);

/* The tensors under Hugging Face's names. The checkpoint takes the model over, and a failure closes it. */
struct checkpoint *gguf_into_checkpoint(struct gguf *gguf, ud_error *error);

/* As tokenizer_load and chat_template_load. */
struct tokenizer *gguf_load_tokenizer(const struct gguf *gguf, ud_error *error);
struct chat_template *gguf_load_chat_template(const struct gguf *gguf, const char *choice, ud_error *error);
