#include "engine/vision/encoders.h"

#include "models/vision/given_rows.h"

static bool starts_view(const struct encoder_slice *slice) {
    return slice->first.phase == 0 && slice->first.chunk == 0;
}

static size_t feature_bytes(const struct encoders *encoders, int rows) {
    return sizeof(float) * rows * config_feature_width(encoders->config);
}

static const uint8_t *pixels_of(const struct encoding_task *task) {
    return task->picture->pixels + task->slice.view.first_byte;
}

static float *features_of(const struct encoders *encoders, const struct encoding_task *task) {
    return task->features->values + feature_bytes(encoders, task->slice.view.first_row) / sizeof(float);
}

static void send_task(const struct encoders *encoders, int member, struct encoding_task *task) {
    const struct command_head head = {.encodes = true};
    if (comm_send_message(encoders->channel, member, &head, sizeof head, &task->outcome) &&
        comm_send(encoders->channel, member, &task->slice, sizeof task->slice, &task->outcome) &&
        starts_view(&task->slice))
        comm_send_message(encoders->channel, member, pixels_of(task), task->slice.view.bytes, &task->outcome);
}

static void receive_outcome(const struct encoders *encoders, int member, struct encoding_task *task) {
    ud_error status;
    if (!comm_receive(encoders->channel, member, &status, sizeof status, &task->outcome)) return;
    task->outcome = status;
    if (status.status == UD_OK && task->slice.last)
        comm_receive(encoders->channel, member, features_of(encoders, task),
                     feature_bytes(encoders, task->slice.view.rows), &task->outcome);
}

void encoders_run(const struct encoders *encoders, struct encoding_task *tasks) {
    const int first_remote = encoders->replica == 0;
    for (int i = first_remote; i < encoders->count; i++)
        if (tasks[i].generation) send_task(encoders, channel_member(encoders->replica, i), &tasks[i]);
    if (first_remote && tasks->generation)
        encoder_run(encoders->own, &tasks->slice, pixels_of(tasks), features_of(encoders, tasks),
                    &tasks->outcome);
    for (int i = first_remote; i < encoders->count; i++)
        if (tasks[i].generation) receive_outcome(encoders, channel_member(encoders->replica, i), &tasks[i]);
    /* An operator that refuses a picture is no fault of the request's. */
    for (int i = 0; i < encoders->count; i++)
        if (tasks[i].outcome.status == UD_ERR_UNSUPPORTED) tasks[i].outcome.status = UD_ERR_INTERNAL;
}

bool encoders_follow(const struct encoders *encoders, struct remote_view *view, ud_error *error) {
    struct encoder_slice slice;
    ud_error status = {0};
    if (!comm_receive(encoders->channel, 0, &slice, sizeof slice, error)) return false;
    const size_t bytes = feature_bytes(encoders, slice.view.rows);
    if (starts_view(&slice)) {
        remote_view_free(view);
        if (!comm_receive_message(encoders->channel, 0, &view->pixels, COMM_PROMPT, error)) return false;
    }
    if (!buffer_reserve(&view->features, bytes))
        error_set_memory(&status, "an image's features");
    else
        encoder_run(encoders->own, &slice, (const uint8_t *)view->pixels.data, (float *)view->features.data,
                    &status);
    const bool sent = comm_send(encoders->channel, 0, &status, sizeof status, error) &&
                      (status.status != UD_OK || !slice.last ||
                       comm_send(encoders->channel, 0, view->features.data, bytes, error));
    if (slice.last) remote_view_free(view);
    return sent;
}

void remote_view_free(struct remote_view *view) {
    buffer_free(&view->pixels);
    buffer_free(&view->features);
}
