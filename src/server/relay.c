#include "server/relay.h"

#include "base/clock.h"
#include "server/bounds.h"
#include "server/emit.h"

/* ---- Ids in flight ---- */

/* A job's ids are its prompts' and, for a batch named as a whole, one more. NULL past the last. */
static const char *id_at(const struct job *job, size_t index) {
    if (index < job->prompt_count) return job->prompts[index].id;
    return index == job->prompt_count && job->is_batch ? job->id : NULL;
}

static void release_ids(json_t *in_flight, const struct job *job, size_t count) {
    for (size_t i = 0; i < count && id_at(job, i); i++) json_object_del(in_flight, id_at(job, i));
}

static bool claim_ids(json_t *in_flight, const struct job *job, ud_error *error) {
    const char *id;
    for (size_t i = 0; (id = id_at(job, i)); i++) {
        bool taken = json_object_get(in_flight, id) != NULL;
        if (!taken && json_object_set_new(in_flight, id, json_true()) == 0) continue;
        release_ids(in_flight, job, i);
        return taken ? FAIL(error, UD_ERR_INVALID, "rid '%s' is already in flight; give each request its own",
                            id)
                     : FAIL_MEMORY(error, "rid");
    }
    return true;
}

void relay_abort(struct service *service, const char *id) {
    for (struct job *job = LIST_FIRST(&service->jobs); job; job = LIST_NEXT(job, link)) job_abort(job, id);
}

/* ---- Outputs ---- */

static size_t held_bytes(const struct choice *choice) {
    size_t bytes = choice->text.length;
    for (size_t i = 0; i < CHOICE_LISTS; i++) bytes += choice->lists[i].length;
    return bytes;
}

static void forget_sent(struct choice *choice) {
    buffer_truncate(&choice->text, 0);
    for (size_t i = 0; i < CHOICE_LISTS; i++) buffer_truncate(&choice->lists[i], 0);
}

static void collect(const struct job *job, struct choice *choice, const ud_output *output) {
    if (choice->outputs++ == 0) emit_piece(&choice->text, "", &choice->prompt->echo, "");
    /* A chat that is taken apart has its text from the format. */
    if (!job->chat) emit_escaped(&choice->text, output->text.data, output->text.length);
    choice->prompt_tokens = output->prompt_tokens;
    choice->completion_tokens = output->completion_tokens;
    choice->cached_tokens = output->cached_tokens;
    choice->reasoning_tokens = output->reasoning_tokens;
    choice->retractions = output->retractions;
    choice->finish = output->finish;
    if (output->finish) choice->seconds = clock_seconds() - exchange_start_time(job->exchange);
    if (output->finish == UD_FINISH_STOP_TOKEN) emit_integer(&choice->matched, output->matched_token);
    if (output->finish == UD_FINISH_STOP_STRING)
        emit_string(&choice->matched, output->matched_text.data, output->matched_text.length);
    job->format->collect(job, choice, output);
}

static bool take_output(struct job *job, struct choice *choice, const ud_output *output, ud_error *error) {
    if (output->finish == UD_FINISH_ERROR) {
        *error = *output->error;
        return false;
    }
    job->held_bytes -= held_bytes(choice);
    collect(job, choice, output);
    if (job->stream) job->format->write_events(job, choice, &job->out);
    if (job->stream && !job->cumulative) forget_sent(choice);
    job->held_bytes += held_bytes(choice);
    return job->held_bytes <= MAX_REPLY_BYTES ||
           FAIL(error, UD_ERR_INVALID, "the reply would be over %d MiB; ask for fewer samples or logprobs",
                MAX_REPLY_BYTES >> 20);
}

/* While this holds, outputs merge in the engine instead of piling up here as events. */
static bool backed_up(const struct job *job) {
    return job->stream && exchange_backlog(job->exchange) + job->out.length > MAX_BACKLOG_BYTES;
}

static bool read_prompt(struct job *job, struct prompt *prompt, ud_error *error) {
    for (const ud_output *output; !backed_up(job) && (output = ud_generation_next(prompt->generation, 0));)
        if (!take_output(job, &prompt->choices[output->sample], output, error)) return false;
    if (ud_generation_done(prompt->generation)) {
        ud_generation_free(prompt->generation);
        prompt->generation = NULL;
        job->unfinished_prompts--;
    }
    return true;
}

/* Goes on from where it last stopped, so that a slow client hears of every prompt in turn. */
static bool read_prompts(struct job *job, ud_error *error) {
    for (size_t i = 0; i < job->prompt_count && !backed_up(job); i++) {
        struct prompt *prompt = &job->prompts[job->next_prompt++ % job->prompt_count];
        if (prompt->generation && !read_prompt(job, prompt, error)) return false;
    }
    return true;
}

/* ---- The life of a job ---- */

static void retire(void *context) {
    struct job *job = context;
    struct usage usage = job_usage(job);
    log_line(job->service->request_log, LOG_INFO, "request %s: %zu prompt tokens, %zu generated%s",
             job_name(job), usage.prompt_tokens, usage.completion_tokens,
             job->unfinished_prompts ? ", unfinished" : "");
    release_ids(job->service->ids_in_flight, job, SIZE_MAX);
    LIST_REMOVE(job, link);
    job_free(job);
}

static void pump(void *context) {
    struct job *job = context;
    ud_error error;
    bool ok = read_prompts(job, &error), done = ok && job->unfinished_prompts == 0;
    if (done) job->format->write_end(job, &job->out);
    if (job->out.failed || (job->stream && !exchange_send(job->exchange, &job->out)))
        ok = FAIL_MEMORY(&error, "the reply");

    if (!ok) {
        log_line(&job->service->logger, LOG_WARNING, "request %s failed: %s", job_name(job), error.message);
        exchange_fail_with(job->exchange, &error);
    } else if (!done) {
        buffer_truncate(&job->out, 0);
        return;
    } else if (job->stream) {
        exchange_end(job->exchange);
    } else {
        exchange_reply(job->exchange, HTTP_OK, &job->out);
    }
    retire(job);
}

void relay_on_wake(evutil_socket_t fd, short what, void *context) {
    (void)fd, (void)what;
    pump(context);
}

bool relay_start(struct service *service, struct job *job, struct exchange *exchange) {
    ud_error error;
    const bool claimed = claim_ids(service->ids_in_flight, job, &error);
    if (!claimed || !job_submit(job, &error)) {
        if (claimed) release_ids(service->ids_in_flight, job, SIZE_MAX);
        job_free(job);
        exchange_fail_with(exchange, &error);
        return false;
    }
    job->exchange = exchange;
    job->unfinished_prompts = job->prompt_count;
    LIST_INSERT_HEAD(&service->jobs, job, link);
    exchange_watch(exchange, (struct exchange_watcher){.closed = retire, .drained = pump, .context = job});
    return true;
}
