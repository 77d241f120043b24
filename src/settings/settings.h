/* Every setting, parsed once and passed to whoever needs it. One table describes them; flags, --help, YAML
 * files, /server_info and the library's options are all made from it. */
#pragma once

#include <jansson.h>

#include "base/error.h"
#include "base/log.h"
#include "settings/bounds.h"
#include "settings/flag.h"

/* How to reach the model hub. */
struct hub_settings {
    char *endpoint;  /* HF_ENDPOINT */
    char *cache_dir; /* --download-dir, else HF_HUB_CACHE, HF_HOME and the defaults; NULL with no home */
    char *token;     /* HF_TOKEN, else the file that `hf auth login` wrote */
    char *ca_file;   /* SSL_CERT_FILE and its like; NULL leaves the system's store */
    char *ca_dir;
    char *revision; /* --revision */
    bool offline;   /* HF_HUB_OFFLINE */

    const _Atomic bool *cancelled; /* another thread sets it to end a load; may be NULL */
};

enum { MAX_DRAFT_NODES = 128, MAX_DRAFT_TOP_K = 32 };

/* A size of 0 follows from the others; see speculation.h. */
struct speculation_settings {
    char *algorithm; /* EAGLE, EAGLE3, STANDALONE, NGRAM; NULL: none */
    char *model_path, *revision, *quantization, *load_format;
    int64_t steps, top_k, nodes;
    bool fixed_tree;

    char *ngram_match_type; /* BFS, PROB */
    int64_t ngram_min_match, ngram_max_match, ngram_min_breadth, ngram_max_breadth, ngram_capacity;
};

enum { MAX_RANKS = 1024 };

/* As they were given; see parallel.h. */
struct parallel_settings {
    int64_t tp_size, pp_size, dp_size, ep_size, attn_dp_size;
    bool dp_attention, dp_lm_head, dp_encoder, single_batch_overlap;
    char *a2a_backend;  /* none, deepep */
    char *deepep_mode;  /* auto, normal, low_latency */
    char *load_balance; /* auto, prefix_affinity, round_robin, total_requests, total_tokens */
    int64_t dispatch_capacity;
    int64_t micro_batch_size; /* 0 lets the engine choose */

    int64_t nodes, node_rank;
    char *address;
    double join_timeout; /* seconds */
    int64_t card_step;
    json_t *numa_nodes;
    bool unbound;

    int launched_rank, launched_size; /* from the variables of mpiexec or srun; else 0 */
    bool spawned;                     /* by another process of Updraft */
};

struct no_repeat_settings {
    int64_t ngram_size, window_size; /* an ngram_size of 0 is off */
    json_t *whitelist;               /* token ids, as text; NULL: the tokenizer's <td> and </td> */
};

/* Structured output. */
struct grammar_settings {
    char *backend; /* "none" refuses constraints; any other is Updraft's own */
    char *whitespace_pattern;
    bool disable_any_whitespace;
    int64_t max_whitespace; /* 0: the usual */
    bool disable_jump_forward;
};

/* Images and videos in requests. */
struct media_settings {
    char *image_mode;
    json_t *process_config, *limits; /* both have a member for each kind: image, video */
    int64_t max_pixels;
    json_t *domains, *folders; /* what clients may name; NULL: nothing */
    int64_t max_bytes, max_memory;
    double timeout; /* seconds */
};

/* SGLang's names, of which each leads those that mean the same. text/reply/forms.c has their rows. */
#define TOOL_CALL_PARSERS                                                                                    \
    "auto none qwen=qwen25=hermes=granite4 qwen3_coder=step3p5=nanbeige llama3 mistral deepseekv3 "          \
    "deepseekv31 gpt-oss granite"
#define REASONING_PARSERS                                                                                    \
    "auto none qwen3=deepseek-v3=deepseek-v4=deepseek-v41=glm45=kimi_k2=mimo=nemotron_3=interns1=dots="      \
    "nanbeige=granite_thinking_parser deepseek-r1=qwen3-thinking=minimax=step3=step3p5=gigachat35 gpt-oss "  \
    "mistral kimi granite granite3.2"

/* Strings are owned, and NULL when unset. A choice is kept as its canonical spelling. */
struct settings {
    /* Model */
    char *model_path;
    char *tokenizer_path;
    char *served_model_name;
    char *load_format;      /* auto, safetensors, gguf, dummy */
    char *dtype;            /* auto, float32, float16, bfloat16 */
    char *kv_cache_dtype;   /* auto, float32, float16, bfloat16, fp8_e4m3 */
    char *quantization;     /* NULL: as stored */
    int64_t context_length; /* 0: the model's */
    json_t *json_model_override_args;
    struct hub_settings hub;

    /* Device */
    char *device;    /* NULL: detect */
    char *cpu_level; /* NULL: the best that the processor has */
    int64_t threads; /* 0: from the affinity mask and the cgroup quota */
    int64_t base_gpu_id;
    bool disable_cuda_graph;
    int64_t cuda_graph_max_bs;
    char *ascend_home; /* ASCEND_HOME_PATH */

    /* Memory and scheduling. 0 lets the engine choose. */
    double mem_fraction_static;
    int64_t max_total_tokens;
    int64_t page_size;
    int64_t max_running_requests;
    int64_t max_queued_requests;  /* -1: no limit */
    int64_t chunked_prefill_size; /* -1: off, so max_prefill_tokens alone bounds a step */
    int64_t max_prefill_tokens;
    bool allow_auto_truncate;
    char *schedule_policy; /* fcfs, lpm, priority */
    bool enable_priority_scheduling;
    bool disable_radix_cache;
    bool disable_overlap_schedule;
    bool audit_kv_pool;
    double watchdog_timeout; /* seconds */
    double log_interval;     /* seconds between lines of statistics */

    struct speculation_settings speculation;
    struct parallel_settings parallel;

    /* Sampling and text */
    int64_t random_seed;     /* -1: drawn at start-up */
    char *sampling_defaults; /* model, openai */
    int64_t stream_interval;
    char *chat_template; /* a file, or the name of one of the model's templates */
    json_t *default_chat_template_kwargs;
    char *reasoning_parser;
    struct no_repeat_settings no_repeat;
    struct grammar_settings grammar;
    struct media_settings media;

    /* Server */
    char *host;
    int64_t port;
    char *api_key;
    char *admin_api_key;
    char *tool_call_parser;
    bool incremental_streaming_output;
    bool enable_cache_report;
    bool enable_custom_logit_processor;
    bool enable_metrics;
    double client_timeout;   /* seconds */
    int64_t client_min_rate; /* bytes a second */
    int64_t client_max_memory;
    bool log_requests;
    char *log_level;

    json_t *given;           /* the flags that were set, by name, without keys */
    json_t *inert_variables; /* names of those in the environment that have no effect here */
};

/* Fills in the defaults. Whether or not it succeeds, settings_free is safe afterwards. */
bool settings_init(struct settings *settings, ud_error *error);
bool settings_copy(struct settings *copy, const struct settings *settings, ud_error *error);
void settings_free(struct settings *settings);

/* Sets what the flag --NAME sets. A switch takes "true" or "false". */
bool settings_set(struct settings *settings, const char *name, const char *value, ud_error *error);

/* Takes the variables of the hub, CANN and MPI's launchers from a NULL-terminated list of NAME=VALUE. What a
 * flag has set stays. */
bool settings_read_environment(struct settings *settings, char *const *environment, ud_error *error);

/* Checks what no single flag can: that the required ones are present and that they agree. */
bool settings_check(const struct settings *settings, ud_error *error);

/* The policy in force, which either of two flags can choose. */
const char *settings_schedule_policy(const struct settings *settings);

struct logger settings_logger(const struct settings *settings);

/* Every flag's value under its snake_case name, without keys and tokens. NULL when out of memory. */
json_t *settings_to_json(const struct settings *settings);

/* Logs a line for each inert flag that was set, and each inert variable. */
void settings_log_inert(const struct settings *settings);

/* The table, with these settings as its fields. */
struct flag_set settings_flags(struct settings *settings);

/* The group of the flags that only the server reads. */
extern const char settings_server_group[];

/* A string that the environment sets and no flag does. The list ends with a NULL name. */
struct settings_variable {
    const char *name;
    size_t offset;
};
extern const struct settings_variable settings_variables[];

static inline char **settings_variable_in(const struct settings *settings,
                                          const struct settings_variable *variable) {
    return (char **)((char *)settings + variable->offset);
}
