#include "engine/step.h"

#include <string.h>

#include "engine/engine.h"

struct step_bounds step_bounds_times(struct step_bounds bounds, int pools) {
    bounds.sequences *= pools;
    bounds.rows *= pools;
    bounds.pages *= pools;
    return bounds;
}

bool step_reserve(struct step *step, const struct step_bounds *bounds, struct arena *arena, ud_error *error) {
    const size_t table_bytes = bounds->sequence_pages * sizeof *step->pages;
    const size_t top_bytes = MAX_TOP_LOGPROBS * sizeof *step->top_tokens;
    const size_t logprob_bytes = (MAX_TOP_LOGPROBS + MAX_LISTED_TOKENS) * sizeof *step->logprobs;
    return (step->entries = arena_alloc(arena, bounds->sequences, sizeof *step->entries, "a step", error)) &&
           (step->outputs = arena_alloc(arena, bounds->rows, sizeof *step->outputs, "a step", error)) &&
           (step->rounds = arena_alloc(arena, bounds->sequences, sizeof *step->rounds, "a step", error)) &&
           (step->nodes = arena_alloc(arena, bounds->rows, sizeof *step->nodes, "a step", error)) &&
           (step->pages = arena_alloc(arena, bounds->sequences, table_bytes, "a step", error)) &&
           (step->top_tokens = arena_alloc(arena, bounds->rows, top_bytes, "a step", error)) &&
           (step->logprobs = arena_alloc(arena, bounds->rows, logprob_bytes, "a step", error));
}

void step_clear(struct step *step) {
    step->entry_count = step->output_count = step->row_count = 0;
    step->page_count = step->top_count = step->logprob_count = 0;
    step->failed = false;
}

static void add_output(struct step *step, const ud_request *request, int index) {
    float *logprobs = step->logprobs + step->logprob_count;
    step->outputs[step->output_count++] = (struct step_output){
        .index = index,
        .scores = {0, step->top_tokens + step->top_count, logprobs, logprobs + request->top_logprobs_num},
    };
    step->top_count += request->top_logprobs_num;
    step->logprob_count += request->top_logprobs_num + request->token_ids_logprob_count;
}

void step_add(struct step *step, struct sequence *sequence, int count, int draft_depth, struct kv_copy copy) {
    const ud_request *request = sequence_request(sequence);
    const int start = sequence->planned, end = start + count, first_output = step->output_count;
    int32_t *pages = step->pages + step->page_count;
    memcpy(pages, sequence->table.pages, sequence->table.count * sizeof *pages);
    step->page_count += sequence->table.count;

    /* With no tokens to draw, the prompt's last row gives nothing but its KV. */
    for (; sequence->next_output < MIN(end, sequence_max_length(sequence) - 1); sequence->next_output++)
        add_output(step, request, sequence->next_output);
    /* Even with no room for guesses, only a round can follow one whose length is still unknown. */
    const bool drafts = draft_depth > 0 || sequence->generation->drafts_forced_text;
    const bool speculates =
        drafts && count == 1 && end == sequence->length && end > (int)request->prompt_length;
    const int depth = speculates ? draft_depth : 0;
    for (int level = 1; level <= depth; level++) add_output(step, request, start + level);
    sequence->length = MAX(sequence->length, sequence->next_output + 1);
    sequence->planned = end;
    sequence->steps_in_flight++;
    sequence->guesses_in_flight += depth;

    step->entries[step->entry_count++] =
        (struct step_entry){.sequence = sequence,
                            .start = start,
                            .count = count,
                            .pages = pages,
                            .page_count = sequence->table.count,
                            .copy = copy,
                            .outputs = step->outputs + first_output,
                            .output_count = step->output_count - first_output,
                            .speculates = speculates,
                            .depth = depth};
    step->row_count += count;
}

void step_shift_pages(struct step *step, int first_entry, int pages, int page_size) {
    for (struct step_entry *entry = step->entries + first_entry;
         pages && entry < step->entries + step->entry_count; entry++) {
        for (int i = 0; i < entry->page_count; i++) entry->pages[i] += pages;
        entry->copy.from_slot += pages * page_size;
        entry->copy.to_slot += pages * page_size;
    }
}
