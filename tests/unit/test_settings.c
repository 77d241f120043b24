#include "settings/settings.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "settings/arguments.h"
#include "unit/unit.h"

/* Words, as a command line or an environment. */
#define WORDS(...) ((char *[]){__VA_ARGS__, NULL})
#define SECRET "s3cr3t"

static struct settings settings;
static ud_error error;
static char folder[] = "/tmp/updraft settings é.XXXXXX";
static char *scratch_file; /* named as the hub's token file is */

static int make_folder(void **state) {
    (void)state;
    scratch_file = mkdtemp(folder) ? string_printf("%s/token", folder) : NULL;
    return scratch_file ? 0 : -1;
}

static int remove_folder(void **state) {
    (void)state;
    unlink(scratch_file);
    free(scratch_file);
    settings_free(&settings);
    return rmdir(folder);
}

static void reset(void) {
    settings_free(&settings);
    assert_true(settings_init(&settings, &error));
}

static void write_scratch(const char *text) {
    FILE *file = fopen(scratch_file, "wb");
    assert_non_null(file);
    fputs(text, file);
    assert_int_equal(fclose(file), 0);
}

/* Starts from the defaults. `yaml` may be NULL. */
static bool launch(char *const *arguments, const char *yaml) {
    reset();
    if (yaml) write_scratch(yaml);
    struct flag_set set = settings_flags(&settings);
    json_t *values = arguments_parse(&set, 1, "model-path", arguments, &error);
    bool launched = values && arguments_assign(&set, 1, values, &error) &&
                    (!yaml || config_file_assign(&set, 1, scratch_file, values, &error));
    json_decref(values);
    return launched;
}

static void read_environment(char *const *environment) {
    reset();
    assert_true(settings_read_environment(&settings, environment, &error));
}

/* Each member of `expected` must be among the settings' values. */
static void assert_values(const char *expected) {
    json_t *wanted = json_loads(expected, 0, NULL), *actual = settings_to_json(&settings), *value;
    assert_non_null(wanted);
    const char *key;
    json_object_foreach(wanted, key, value) {
        if (!json_equal(value, json_object_get(actual, key))) fail_msg("%s differs from %s", key, expected);
    }
    json_decref(wanted);
    json_decref(actual);
}

static void assert_refused(bool accepted, const char *message) {
    if (accepted) fail_msg("accepted where \"%s\" was expected", message);
    assert_contains(error.message, message);
    assert_null(strstr(error.message, SECRET));
}

static void defaults(void **state) {
    (void)state;
    reset();
    assert_values(
        "{\"host\": \"127.0.0.1\", \"port\": 30000, \"max_queued_requests\": -1, \"random_seed\": -1, "
        "\"max_prefill_tokens\": 16384, \"context_length\": null, \"dtype\": \"auto\", \"tp_size\": 1, "
        "\"quantization\": null, \"log_requests\": false, \"trust_remote_code\": false}");
    assert_string_equal(settings.hub.endpoint, "https://huggingface.co");
    assert_refused(settings_check(&settings, &error), "--model-path is required");
}

static void every_row_is_sound(void **state) {
    (void)state;
    reset();
    struct flag_set set = settings_flags(&settings);
    for (const struct flag *flag = set.flags; flag < set.flags + set.count; flag++) {
        const char *aliases = flag->aliases;
        for (ud_text name = {flag->name, strlen(flag->name)}; name.length;
             name = flag_next_word(&aliases, " ")) {
            char *spelling = strndup(name.data, name.length);
            struct flag_match match;
            assert_true(flag_find(&set, 1, spelling, name.length, &match, &error));
            assert_ptr_equal(match.flag, flag);
            free(spelling);
        }
        assert_int_equal(flag->help != NULL, flag->use == FLAG_APPLIED);
        assert_int_equal(flag->choices != NULL, flag->type == FLAG_CHOICE);
        if (flag->initial) assert_true(settings_set(&settings, flag->name, flag->initial, &error));
    }
}

static void command_line_syntax(void **state) {
    (void)state;
    assert_true(launch(WORDS("--port", "1", "org/model", "--port=2", "--mem-frac", ".5", "--context-l", "2Ki",
                             "--dtype", "HALF", "--chunked-prefill-size", "-1", "--log-requests", "--tp", "4",
                             "--tensor-parallel-size=1", "--page_size", "32", "--served-model-name=--a=b",
                             "--enable-cache-report", "--enable-cache-report=false"),
                       NULL));
    assert_values(
        "{\"model_path\": \"org/model\", \"port\": 2, \"mem_fraction_static\": 0.5, \"page_size\": 32, "
        "\"context_length\": 2048, \"dtype\": \"float16\", \"chunked_prefill_size\": -1, "
        "\"log_requests\": true, \"served_model_name\": \"--a=b\", \"enable_cache_report\": false}");
    assert_true(launch(WORDS("--", "-odd"), NULL));
    assert_string_equal(settings.model_path, "-odd");
}

static void inert_flags_consume_their_values(void **state) {
    (void)state;
    assert_true(launch(WORDS("--attention-backend", "ascend", "--trust-remote-code", "m", "--cuda-graph-bs",
                             "1", "2", "4", "--port", "9"),
                       NULL));
    assert_values("{\"model_path\": \"m\", \"port\": 9, \"attention_backend\": \"ascend\", "
                  "\"trust_remote_code\": true, \"cuda_graph_bs\": [\"1\", \"2\", \"4\"]}");
}

static void sizes(void **state) {
    (void)state;
    static const struct {
        const char *text;
        int64_t value;
    } good[] = {{"010", 10},        {"1k", 1000},           {"25.6k", 25600},
                {"1.2345k", 1234},  {"3M", 3000000},        {"1Mi", 1 << 20},
                {"2Gi", 2LL << 30}, {"0.5T", 500000000000}, {"9223372036854775807", INT64_MAX}};
    static const char *const bad[] = {"",
                                      "k",
                                      "1K",
                                      "1.5",
                                      "1.5Ki",
                                      "1kk",
                                      "1 k",
                                      "0x10",
                                      "1e3",
                                      "-1k",
                                      "-2",
                                      "9999999T",
                                      "9223372036854775808"};
    reset();
    for (size_t i = 0; i < COUNT_OF(good); i++) {
        assert_true(settings_set(&settings, "random-seed", good[i].text, &error));
        assert_int_equal(settings.random_seed, good[i].value);
    }
    for (size_t i = 0; i < COUNT_OF(bad); i++)
        assert_refused(settings_set(&settings, "random-seed", bad[i], &error),
                       "--random-seed takes a whole number");
    assert_int_equal(settings.random_seed, INT64_MAX);
}

static void bad_command_lines(void **state) {
    (void)state;
    static const struct {
        char *arguments[5];
        const char *message;
    } cases[] = {
        {{"--prot", "1"}, "--prot is not a supported flag; did you mean --port?"},
        {{"--api-kye=" SECRET}, "did you mean --api-key?"},
        {{"--zzzzzz"}, "--zzzzzz is not a supported flag; --help"},
        {{"--=1"}, "is not a supported flag"},
        {{"--max-p", "1", "--max", "1"}, "--max is ambiguous; it could be --max-total-tokens, "},
        {{"--port"}, "--port needs a value"},
        {{"--host", "--port", "1"}, "--host needs a value"},
        {{"--port", "65536"}, "--port takes a whole number from 0 to 65535, not '65536'"},
        {{"--mem-frac", "0"}, "above 0 and up to 1"},
        {{"--mem-frac", "nan"}, "not 'nan'"},
        {{"--mem-frac", "0,8"}, "not '0,8'"},
        {{"--device", "xpu"}, "--device takes cpu, npu or cuda, not 'xpu'"},
        {{"--kv-cache-dtype", "fp8_e5m2"},
         "takes auto, bfloat16, float16, float32 or fp8_e4m3, not 'fp8_e5m2'"},
        {{"--json-model-override-args", "[]"}, "takes a JSON object"},
        {{"--json-model-override-args", "{'a': 1}"}, "takes a JSON object ("},
        {{"--log-requests=maybe"}, "takes true or false"},
        {{"--cpu-offload-gb", "2"},
         "--cpu-offload-gb is refused: Updraft does not support offloading; leave the flag out or set it to "
         "0"},
        {{"--speculative-algo", "DFLASH"}, "takes EAGLE, EAGLE3, STANDALONE or NGRAM, not"},
        {{"--enable-trace"}, "--enable-trace is refused"},
        {{"--api-key", ""}, "--api-key is empty"},
        {{"--api-key " SECRET}, "--api-key is followed by ' '"},
        {{"-api-key=" SECRET}, "flags begin with two dashes"},
        {{"m", "--api-key", "half", SECRET}, "--api-key takes one value"},
        {{"m", "--log-requests", "true"}, "--log-requests is a switch"},
        {{"a", "b"}, "unexpected argument 'b'"},
        {{"a", "--model", "b"}, "--model-path is given, and so is"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        assert_refused(launch(cases[i].arguments, NULL), cases[i].message);
}

static void yaml_values(void **state) {
    (void)state;
    assert_true(launch(WORDS("--port", "7", "--tp", "1", "--log-requests=false"),
                       "\xEF\xBB\xBF# A comment\r\n"
                       "model: &name caf\xC3\xA9/1.10\r\n"
                       "served_model_name: *name\r\n"
                       "revision: 1.10\r\n"
                       "port: 8\r\n"
                       "tp-size: 2\r\n"
                       "log-requests: true\r\n"
                       "allow-auto-truncate: Yes\r\n"
                       "enable-trace: false\r\n"
                       "quantization: null\r\n"
                       "context-length: 4k\r\n"
                       "cuda-graph-bs: [1, 2]\r\n"
                       "default-chat-template-kwargs: '{\"a\": 1}'\r\n"
                       "json-model-override-args:\r\n"
                       "  rope: {factor: 4.0, type: yarn, theta: 1e6, list: [1, '1', false, ~]}\r\n"));
    assert_values(
        "{\"model_path\": \"café/1.10\", \"served_model_name\": \"café/1.10\", \"revision\": \"1.10\", "
        "\"port\": 7, \"log_requests\": false, \"allow_auto_truncate\": true, \"context_length\": 4000, "
        "\"cuda_graph_bs\": [\"1\", \"2\"], \"default_chat_template_kwargs\": {\"a\": 1}, "
        "\"json_model_override_args\": {\"rope\": {\"factor\": 4.0, \"type\": \"yarn\", \"theta\": 1e6, "
        "\"list\": [1, \"1\", false, null]}}}");
    assert_true(launch(WORDS("m"), ""));
    assert_true(launch(WORDS("m"), "---\n# nothing yet\n"));
}

static void bad_yaml(void **state) {
    (void)state;
    static const char *const cases[][2] = {
        {"host: h\nprot: 1\n", "token:2: --prot is not a supported flag; did you mean --port?"},
        {"\n\nenable-hicache: true\n", "token:3: enable-hicache: --enable-hierarchical-cache is refused"},
        {"port: many\n", "token:1: port: --port takes a whole number"},
        {"port: [1, 2]\n", "token:1: port: expected text or a number"},
        {"host: \"a\\0b\"\n", "token:1: host: expected text"},
        {"api-key:\n", "--api-key is empty"},
        {"api-key:" SECRET "\n", "token:1: expected lines such as"},
        {"api-key:" SECRET ": 1\n", "--api-key is followed by ':'"},
        {"port: 1\napi-key: " SECRET ": x\n", "token:2: not valid YAML"},
        {"port: 1\nhost: caf\xE9 x\n", "token:2: not valid YAML in UTF-8"},
        {"port: *missing\n", "undefined alias"},
        {"- port\n", "expected lines such as"},
        {"[port]: 1\n", "a key must be a flag's name"},
        {"port: 1\n---\nport: 2\n", "token:2: a second document"},
        {"host: [[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[\n", "beyond the limit of 32 levels"},
        {"json-model-override-args: &a {b: *a}\n", "aliases expand beyond"},
        {"json-model-override-args: {a: &a [1,1,1,1,1,1,1,1], b: &b [*a,*a,*a,*a,*a,*a,*a,*a],\n"
         " c: &c [*b,*b,*b,*b,*b,*b,*b,*b], d: &d [*c,*c,*c,*c,*c,*c,*c,*c],\n"
         " e: &e [*d,*d,*d,*d,*d,*d,*d,*d], f: [*e,*e,*e,*e,*e,*e,*e,*e]}\n",
         "aliases expand beyond"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) assert_refused(launch(WORDS("m"), cases[i][0]), cases[i][1]);
}

static void cache_folder(void **state) {
    (void)state;
    static const struct {
        char *environment[5];
        const char *folder;
    } cases[] = {
        {{"HOME=/h", "HF_HOME=", "HF_HOMEWARD=/no"}, "/h/.cache/huggingface/hub"},
        {{"HOME=/h", "XDG_CACHE_HOME=/x"}, "/x/huggingface/hub"},
        {{"HOME=/h", "XDG_CACHE_HOME=/x", "HF_HOME=~/hf"}, "/h/hf/hub"},
        {{"HF_HOME=/no", "HUGGINGFACE_HUB_CACHE=/old"}, "/old"},
        {{"HUGGINGFACE_HUB_CACHE=/old", "HF_HUB_CACHE=/$A/${A}b/$UNSET/${A/$", "A=a"}, "/a/ab/$UNSET/${A/$"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        read_environment(cases[i].environment);
        assert_string_equal(settings.hub.cache_dir, cases[i].folder);
    }
    read_environment(WORDS("LANG=C"));
    assert_null(settings.hub.cache_dir);

    assert_true(launch(WORDS("--download-dir=~/mine"), NULL));
    assert_true(settings_read_environment(&settings, WORDS("HOME=/h", "HF_HUB_CACHE=/no"), &error));
    assert_string_equal(settings.hub.cache_dir, "/h/mine");
}

static void hub_variables(void **state) {
    (void)state;
    char *on[] = {"HF_HUB_OFFLINE=1", "HF_HUB_OFFLINE=on", "HF_HUB_OFFLINE=YES", "TRANSFORMERS_OFFLINE=True"};
    for (size_t i = 0; i < COUNT_OF(on); i++) {
        read_environment(WORDS(on[i]));
        assert_true(settings.hub.offline);
    }
    read_environment(WORDS("HF_HUB_OFFLINE=0", "HF_ENDPOINT=http://mirror.test//", "CURL_CA_BUNDLE=/c.pem",
                           "SSL_CERT_FILE=/s.pem", "SSL_CERT_DIR=/certs"));
    assert_false(settings.hub.offline);
    assert_string_equal(settings.hub.endpoint, "http://mirror.test");
    assert_string_equal(settings.hub.ca_file, "/s.pem");
    assert_string_equal(settings.hub.ca_dir, "/certs");

    read_environment(WORDS("REQUESTS_CA_BUNDLE=/"));
    assert_null(settings.hub.ca_file);
    assert_string_equal(settings.hub.ca_dir, "/");
}

static void hub_token(void **state) {
    (void)state;
    char *home = string_printf("HF_HOME=%s", folder), *path = string_printf("HF_TOKEN_PATH=%s", scratch_file);
    write_scratch("\xEF\xBB\xBF from_file \r\n");
    read_environment(WORDS(home, "HF_TOKEN="));
    assert_string_equal(settings.hub.token, "from_file");
    read_environment(WORDS(path));
    assert_string_equal(settings.hub.token, "from_file");
    read_environment(WORDS(home, "HF_TOKEN=a\r\nb\n"));
    assert_string_equal(settings.hub.token, "ab");
    read_environment(WORDS(home, "HF_TOKEN=a", "HF_HUB_DISABLE_IMPLICIT_TOKEN=1"));
    assert_null(settings.hub.token);
    write_scratch("\n");
    read_environment(WORDS(home));
    assert_null(settings.hub.token);
    free(home);
    free(path);
}

static void keys_stay_out_of_json(void **state) {
    (void)state;
    assert_true(launch(WORDS("bad\xFF", "--api-key", SECRET, "--admin-api-key", SECRET), NULL));
    assert_true(settings_read_environment(&settings, WORDS("HF_TOKEN=" SECRET), &error));
    assert_true(settings_check(&settings, &error));
    json_t *values = settings_to_json(&settings);
    char *text = json_dumps(values, 0);
    assert_contains(text, "\"model_path\": \"bad?\"");
    assert_null(strstr(text, SECRET));
    free(text);
    json_decref(values);

    assert_true(settings_set(&settings, "api-key", SECRET "\n", &error));
    assert_refused(settings_check(&settings, &error), "--api-key holds a control character");
}

static void a_copy_outlives_its_source(void **state) {
    (void)state;
    assert_true(launch(WORDS("m", "--api-key", "k", "--json-model-override-args", "{\"a\": [1]}",
                             "--revision", "r", "--attention-backend", "fa3", "--log-level", "WARN"),
                       NULL));
    assert_true(settings_read_environment(&settings, WORDS("HF_TOKEN=t", "SSL_CERT_FILE=f"), &error));
    struct settings copy;
    assert_true(settings_copy(&copy, &settings, &error));
    settings_free(&settings);
    settings = copy;
    assert_values("{\"model_path\": \"m\", \"json_model_override_args\": {\"a\": [1]}, \"revision\": \"r\", "
                  "\"attention_backend\": \"fa3\"}");
    assert_string_equal(settings.api_key, "k");
    assert_string_equal(settings.hub.token, "t");
    assert_int_equal(settings_logger(&settings).level, LOG_WARNING);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(defaults),
        cmocka_unit_test(every_row_is_sound),
        cmocka_unit_test(command_line_syntax),
        cmocka_unit_test(inert_flags_consume_their_values),
        cmocka_unit_test(sizes),
        cmocka_unit_test(bad_command_lines),
        cmocka_unit_test(yaml_values),
        cmocka_unit_test(bad_yaml),
        cmocka_unit_test(cache_folder),
        cmocka_unit_test(hub_variables),
        cmocka_unit_test(hub_token),
        cmocka_unit_test(keys_stay_out_of_json),
        cmocka_unit_test(a_copy_outlives_its_source),
    };
    return cmocka_run_group_tests(tests, make_folder, remove_folder);
}
