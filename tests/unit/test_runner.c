/* A step allocates nothing. With one compute thread, all of a step runs on the thread named "runner". */
#include <stdatomic.h>
#include <sys/prctl.h>

#include "unit/tiny_engine.h"

static atomic_bool counting;
static atomic_int by_runner, by_engine;

static void count_allocation(void) {
    if (!counting) return;
    char thread[16] = "";
    prctl(PR_GET_NAME, thread);
    by_runner += strcmp(thread, "runner") == 0;
    by_engine += strcmp(thread, "engine") == 0;
}

#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
void __sanitizer_malloc_hook(const volatile void *memory, size_t size);

void __sanitizer_malloc_hook(const volatile void *memory, size_t size) {
    (void)memory, (void)size;
    count_allocation();
}
#else
void *__libc_malloc(size_t size);
void *__libc_calloc(size_t nmemb, size_t size);
void *__libc_realloc(void *ptr, size_t size);
void *__libc_memalign(size_t alignment, size_t size);

void *malloc(size_t size) {
    count_allocation();
    return __libc_malloc(size);
}

void *calloc(size_t nmemb, size_t size) {
    count_allocation();
    return __libc_calloc(nmemb, size);
}

void *realloc(void *ptr, size_t size) {
    count_allocation();
    return __libc_realloc(ptr, size);
}

void *aligned_alloc(size_t alignment, size_t size) {
    count_allocation();
    return __libc_memalign(alignment, size);
}
#endif

static void steps_allocate_nothing(void **state) {
    static const int32_t prompt[200];
    struct reply replies[4] = {0};
    char *folder = tiny_model_new(TINY_LLAMA);
    ud_engine *engine = tiny_engine_open(folder, "threads=1");
    (void)state;
    ud_request request = UD_REQUEST_INIT;
    request.prompt = prompt;
    request.prompt_length = request.max_new_tokens = 1;
    replies_finish(replies, tiny_generate(engine, &request)); /* a thread's own start may allocate */
    replies_free(replies, 1);

    request.prompt_length = request.max_new_tokens = COUNT_OF(prompt);
    request.n = request.top_logprobs_num = request.logprob_start_len = COUNT_OF(replies);
    request.top_p = request.frequency_penalty = 0.5f;
    request.ignore_eos = request.return_logprob = true;
    counting = true;
    replies_finish(replies, tiny_generate(engine, &request));
    counting = false;
    assert_int_equal(by_runner, 0);
    assert_true(by_engine > 0); /* the replies grew, so the counting works */
    replies_free(replies, COUNT_OF(replies));
    ud_engine_close(engine);
    scratch_free(folder);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(steps_allocate_nothing)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
