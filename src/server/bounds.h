/* The server's limits. Those of one prompt are the engine's. docs/limits.md lists them all. */
#pragma once

enum {
    MAX_HEADER_BYTES = 64 << 10,
    MAX_BODY_BYTES = 32 << 20,
    MAX_JSON_DEPTH = 64,
    MAX_BYTES_PER_TOKEN = 32,     /* over a whole context; real text has about 4 */
    PROMPT_SLACK_BYTES = 1 << 20, /* so that a prompt that is merely too long is told its count of tokens */
    MAX_BATCH_PROMPTS = 1024,
    MAX_BATCH_SAMPLES = 4096,
    MAX_BATCH_ENTRIES = 16 << 20,       /* prompt logprobs, biases and stops, which a batch multiplies */
    MAX_BATCH_IMAGE_TOKENS = 256 << 10, /* the pixels of each are kept until its prompt is done */
    MAX_VIDEO_BYTES = 512 << 20,
    MAX_ID_BYTES = 256,
    MAX_LABEL_BYTES = 4096, /* a model name or a cache salt, which each chunk or prompt repeats */
    MAX_REPLY_BYTES = 512 << 20,
    MAX_BACKLOG_BYTES = 64 << 10, /* unsent events beyond which a stream stops reading the engine */
};
