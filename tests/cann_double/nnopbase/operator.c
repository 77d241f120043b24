// The two phases of every operator, and its executor.
#include "nnopbase/operator.h"

#include "runtime/graphs.h"
#include "runtime/handles.h"
#include "runtime/ledger.h"

#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

enum { MAX_OPERANDS = 16, MAX_DESCRIPTORS = 32, BASE_WORKSPACE = 4096, MAX_OUTPUT_WORKSPACE = 1 << 20 };

struct executor {
    struct kernel kernel;
    struct operation *operation;
    struct card *card;
    pthread_t thread;
    void *arguments;
    int64_t workspace_bytes;
    bool sizing, repeatable;
    struct operand {
        const struct tensor *tensor;
        unsigned flags;
    } operands[MAX_OPERANDS];
    struct span spans[MAX_OPERANDS]; // kernel.span_count counts the operands too
    struct descriptor {
        const void *handle;
        const char *name;
    } descriptors[MAX_DESCRIPTORS];
    int descriptor_count;
};

static struct executor *planning;
static const struct operation *active; // being checked or run
static bool falsifying;

int operator_version(void) {
    return active->version;
}

void operator_add_workspace(int64_t bytes) {
    planning->workspace_bytes += bytes;
}

bool operator_is_sizing(void) {
    return planning && planning->sizing;
}

enum status operator_limit_status(void) {
    return active->tiled ? NN_TILING : NN_INVALID;
}

void kernel_fault(const char *format, ...) {
    char message[384];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    queue_violate(RT_KERNEL_FAULT, "the AI Core faulted in %s: %s", active->launcher.name, message);
}

static void *scratch_copy(const void *object, size_t bytes) {
    return memcpy(scratch(bytes, 1), object, bytes);
}

static const void *descriptor(enum handle_kind kind, const void *handle, const char *name) {
    const void *object = handle_object(kind, handle, name);
    if (planning->descriptor_count == MAX_DESCRIPTORS) give_up("raise MAX_DESCRIPTORS");
    planning->descriptors[planning->descriptor_count++] = (struct descriptor){handle, name};
    return object;
}

static bool is_transposed(const struct tensor *tensor) {
    return rank(tensor) >= 2 && tensor_swapped(tensor, rank(tensor) - 2, rank(tensor) - 1).contiguous;
}

static void check_tensor(const struct tensor *tensor, const struct parameter *parameter) {
    const char *name = parameter->name;
    unsigned flags = parameter->flags;
    require(type_in(tensor->type, parameter->types), NN_INVALID, "%s is %s, not %s", name,
            type_name(tensor->type), type_names(parameter->types));
    require(on_950() || !type_in(tensor->type, MICROSCALING), NN_INVALID, "%s is %s, which %s does not have",
            name, type_name(tensor->type), settings.soc_name);
    require(tensor->format == FORMAT_ND, NN_INVALID, "%s has format %d, not ND", name, tensor->format);
    expect(tensor->count || flags & EMPTY, "%s, %s, must not be empty", name, shape_text(tensor->shape));
    require(tensor->contiguous || flags & STRIDED || (flags & TRANSPOSED && is_transposed(tensor)),
            NN_INVALID, "%s must be contiguous%s", name, flags & TRANSPOSED ? " or transposed" : "");
    require(!(flags & (OUT | IN_OUT)) || !tensor_overlaps_itself(tensor), NN_INVALID,
            "%s is written, but its strides put several elements in one place", name);
}

static const struct tensor *bind_tensor(const void *handle, const struct parameter *parameter) {
    struct tensor *tensor = scratch_copy(descriptor(HANDLE_TENSOR, handle, parameter->name), sizeof *tensor);
    tensor->name = parameter->name;
    tensor->wrong = &falsifying;
    check_tensor(tensor, parameter);
    if (!tensor->count) return tensor;

    size_t bytes = (tensor->storage * type_bits(tensor->type) + 7) / 8;
    struct span storage = memory_on_device((void *)tensor->address, bytes, NN_INVALID, tensor->name);
    tensor->data = storage.data;
    struct span span = tensor_span(tensor);
    span.allocation = storage.allocation;
    span.written = parameter->flags & (OUT | IN_OUT);
    int at = planning->kernel.span_count++;
    if (at == MAX_OPERANDS) give_up("raise MAX_OPERANDS");
    planning->spans[at] = span;
    planning->operands[at] = (struct operand){tensor, parameter->flags};
    return tensor;
}

static const void *bind(const void *given, const struct parameter *parameter) {
    const char *name = parameter->name;
    require(given || parameter->flags & (OPTIONAL | ABSENT), NN_NULL, "%s is NULL", name);
    if (!given) return NULL;
    require(!(parameter->flags & ABSENT), NN_INVALID,
            "%s must be NULL: CANN reserves it, or the double does not model it", name);
    switch (parameter->kind) {
    case KIND_LIST: {
        const struct list *list = descriptor(HANDLE_LIST, given, name);
        require(list->count == 1, NN_INVALID,
                "%s has %" PRId64 " tensors; the double models lists of one, and an absent list is NULL",
                name, list->count);
        return bind_tensor(list->tensors[0], parameter);
    }
    case KIND_ARRAY: {
        const struct array *array = descriptor(HANDLE_ARRAY, given, name);
        return scratch_copy(array, sizeof *array + array->count * sizeof array->values[0]);
    }
    case KIND_SCALAR: {
        const struct scalar *scalar = descriptor(HANDLE_SCALAR, given, name);
        require(type_in(scalar->type, parameter->types), NN_INVALID, "%s is %s, not %s", name,
                type_name(scalar->type), type_names(parameter->types));
        return scratch_copy(scalar, sizeof *scalar);
    }
    case KIND_TEXT: return scratch_copy(given, strlen(given) + 1);
    default: return bind_tensor(given, parameter);
    }
}

static void check_overlaps(const struct executor *executor) {
    const struct operand *operands = executor->operands;
    for (int out = 0; out < executor->kernel.span_count; out++)
        for (int other = 0; other < executor->kernel.span_count && executor->spans[out].written; other++) {
            const struct tensor *a = operands[out].tensor, *b = operands[other].tensor;
            if (other == out || (operands[other].flags & MAY_BE_OUT && tensors_identical(a, b))) continue;
            require(!tensors_overlap(a, b), NN_INVALID, "%s is written, and overlaps %s", a->name, b->name);
        }
}

// The sizes are made up. As on a card, they grow with the outputs, and with views that must be made
// contiguous.
static void size_workspace(struct executor *executor) {
    int64_t bytes = executor->operation->needs_workspace ? BASE_WORKSPACE : 0;
    for (int i = 0; i < executor->kernel.span_count; i++) {
        const struct operand *operand = &executor->operands[i];
        bool gathered = !operand->tensor->contiguous && !is_transposed(operand->tensor);
        if (gathered || (executor->operation->needs_workspace && operand->flags & OUT))
            bytes += operand->tensor->count * type_bits(operand->tensor->type) / 8;
    }
    executor->workspace_bytes += bytes < MAX_OUTPUT_WORKSPACE ? bytes : MAX_OUTPUT_WORKSPACE;
}

static void zero_outputs(const struct executor *executor) {
    for (int i = 0; i < executor->kernel.span_count; i++) {
        const struct tensor *tensor = executor->operands[i].tensor;
        if (!(executor->operands[i].flags & OUT)) continue;
        if (tensor->contiguous) span_fill(&executor->spans[i], 0);
        for (int64_t at = 0; !tensor->contiguous && at < tensor->count; at++) tensor_set(tensor, at, 0);
    }
}

static bool writes_anything(const struct executor *executor) {
    for (int i = 0; i < executor->kernel.span_count; i++)
        if (executor->spans[i].written) return true;
    return false;
}

static void run(const struct kernel *kernel) {
    const struct executor *executor = (const struct executor *)kernel;
    struct operation *operation = executor->operation;
    planning = NULL;
    active = operation;
    operation->runs++;
    if (symbol_injects(&operation->launcher, INJECT_FAULT, operation->runs)) {
        char message[128];
        snprintf(message, sizeof message, "the AI Core faulted in %s, as CANN_DOUBLE_FAULT asks",
                 kernel->name);
        queue_fail(RT_KERNEL_FAULT, message);
    }
    falsifying = symbol_injects(&operation->launcher, INJECT_WRONG, operation->runs);
    if (settings.skip_math)
        zero_outputs(executor);
    else if (writes_anything(executor))
        operation->run(executor->arguments);
}

static __attribute__((noinline)) void plan(const struct first_phase *phase,
                                           const struct parameter *parameters, const void *arguments,
                                           size_t bytes, uint64_t *workspace_bytes, const void **handle) {
    api_admit(ON_A_CARD);
    struct operation *operation = phase->operation;
    require(workspace_bytes && handle, NN_NULL, "workspaceSize and executor must not be NULL");
    require(settings.chip & ~operation->absent_from, NN_NO_KERNEL, "there is no kernel for %s",
            settings.soc_name);
    struct executor *executor = scratch(1, sizeof *executor);
    executor->kernel = (struct kernel){
        .name = operation->launcher.name, .references = 1, .spans = executor->spans, .run = run};
    executor->operation = operation;
    executor->card = card_current();
    executor->thread = pthread_self();
    executor->sizing = phase->sizing;
    executor->arguments = scratch_copy(arguments, bytes);
    planning = executor;
    active = operation;

    for (const struct parameter *parameter = parameters; parameter->name; parameter++) {
        if (parameter->kind == KIND_VALUE) continue;
        char *field = (char *)executor->arguments + parameter->offset;
        const void *pointer;
        memcpy(&pointer, field, sizeof pointer);
        pointer = bind(pointer, parameter);
        memcpy(field, &pointer, sizeof pointer);
    }
    operation->check(executor->arguments);
    check_overlaps(executor);
    size_workspace(executor);

    executor->kernel.memory = scratch_take();
    *workspace_bytes = executor->workspace_bytes;
    *handle = handle_open(HANDLE_EXECUTOR, executor);
}

int operator_plan(struct first_phase *phase, const struct parameter *parameters, const void *arguments,
                  size_t bytes, uint64_t *workspace_bytes, const void **executor) {
    api_enter(&phase->symbol);
    if (setjmp(api_escape) == 0) plan(phase, parameters, arguments, bytes, workspace_bytes, executor);
    return api_leave();
}

static struct span workspace_for(const struct executor *executor, void *address, uint64_t bytes) {
    require(bytes >= (uint64_t)executor->workspace_bytes, NN_INVALID,
            "workspaceSize is %" PRIu64 ", but the first phase asked for %" PRId64, bytes,
            executor->workspace_bytes);
    require(bytes || !address, NN_INVALID, "workspace must be NULL when workspaceSize is 0");
    if (!bytes) return (struct span){0};
    require((uintptr_t)address % 64 == 0, NN_INVALID, "workspace, at %p, is not aligned to 64 bytes",
            address);
    struct span workspace = memory_on_device(address, bytes, NN_INVALID, "workspace");
    workspace.bytes = executor->workspace_bytes;
    workspace.written = true;
    for (int i = 0; i < executor->kernel.span_count; i++)
        require(!spans_overlap(&workspace, &executor->spans[i]), NN_INVALID, "workspace overlaps %s",
                executor->operands[i].tensor->name);
    return workspace;
}

static __attribute__((noinline)) void launch(const struct operation *operation, void *workspace,
                                             uint64_t bytes, const void *handle, const void *stream_handle) {
    api_admit(ON_A_CARD);
    struct executor *executor = handle_object(HANDLE_EXECUTOR, handle, "executor");
    require(executor->operation == operation, NN_INTERNAL, "the executor is %s's", executor->kernel.name);
    require(!executor->sizing, NN_INTERNAL,
            "an executor from GetMaxWorkspaceSize has no lengths, and cannot run");
    require(pthread_equal(executor->thread, pthread_self()), NN_INTERNAL,
            "the first phase ran on another thread");
    require(executor->card == card_current(), NN_RUNTIME, "the first phase ran on device %d",
            executor->card->id);
    for (int i = 0; i < executor->descriptor_count; i++)
        require(handle_is_open(executor->descriptors[i].handle), NN_INVALID,
                "%s was destroyed before the second phase", executor->descriptors[i].name);
    struct stream *stream = stream_from(stream_handle);
    struct task task = {
        .kind = TASK_KERNEL, .kernel = &executor->kernel, .to = workspace_for(executor, workspace, bytes)};
    stream_submit(stream, &task);
    ledger_add(TOTAL_LAUNCHES, 1);
    ledger_trace("launch %s %s", executor->kernel.name,
                 stream->capture  ? "captured"
                 : stream->update ? "update"
                                  : "queued");
    if (executor->repeatable) return;
    handle_close(handle);
    kernel_release(&executor->kernel);
}

int operator_launch(struct operation *operation, void *workspace, uint64_t workspace_bytes,
                    const void *executor, const void *stream) {
    api_enter(&operation->launcher);
    if (setjmp(api_escape) == 0) launch(operation, workspace, workspace_bytes, executor, stream);
    return api_leave();
}

API(aclSetAclOpExecutorRepeatable, ANY_TIME, (const void *handle), (handle), .refusal = NN_INTERNAL) {
    struct executor *executor = handle_object(HANDLE_EXECUTOR, handle, "executor");
    executor->repeatable = true;
}

API(aclDestroyAclOpExecutor, ANY_TIME, (const void *handle), (handle), .refusal = NN_INTERNAL) {
    struct executor *executor = handle_object(HANDLE_EXECUTOR, handle, "executor");
    handle_close(handle);
    kernel_release(&executor->kernel);
}
