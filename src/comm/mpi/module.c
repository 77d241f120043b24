/* A transport on MPI_COMM_WORLD. */
#include <limits.h>
#include <mpi.h>
#include <string.h>

#include "comm/mpi_module.h"

_Static_assert(sizeof(MPI_Request) <= sizeof(transport_handle), "a handle must hold a request");

struct mpi_transport {
    struct transport transport;
    struct bell *bells[MAX_RANKS];
    MPI_Comm host;
    MPI_Win window;
};

/* MPICH's text for a code is a stack of lines, and that for its class is one. */
static bool succeeded(int code, const char *call, ud_error *error) {
    if (code == MPI_SUCCESS) return true;
    char text[MPI_MAX_ERROR_STRING] = "";
    int kind = MPI_ERR_OTHER, length;
    MPI_Error_class(code, &kind);
    MPI_Error_string(kind, text, &length);
    return FAIL(error, UD_ERR_DEVICE, "%s failed: %s", call, text);
}

#define CALL(function, ...) succeeded(function(__VA_ARGS__), #function, error)

static bool fits(size_t bytes, ud_error *error) {
    return bytes <= INT_MAX ||
           FAIL(error, UD_ERR_UNSUPPORTED,
                "a message of %zu bytes is more than MPI takes; lower --chunked-prefill-size", bytes);
}

static bool start_send(struct transport *self, int peer, int tag, const void *data, size_t bytes,
                       transport_handle *handle, ud_error *error) {
    (void)self;
    return fits(bytes, error) &&
           CALL(MPI_Isend, data, (int)bytes, MPI_BYTE, peer, tag, MPI_COMM_WORLD, (MPI_Request *)handle);
}

static bool start_receive(struct transport *self, int peer, int tag, void *data, size_t capacity,
                          transport_handle *handle, ud_error *error) {
    (void)self;
    return CALL(MPI_Irecv, data, (int)MIN(capacity, INT_MAX), MPI_BYTE, peer, tag, MPI_COMM_WORLD,
                (MPI_Request *)handle);
}

static bool test(struct transport *self, transport_handle handle, bool *done, ud_error *error) {
    (void)self;
    MPI_Request request;
    int flag = 0;
    memcpy(&request, &handle, sizeof request);
    const bool tested = CALL(MPI_Test, &request, &flag, MPI_STATUS_IGNORE);
    *done = flag;
    return tested;
}

/* MPI touches no buffer unless it is polled. */
static void abandon(struct transport *self) {
    (void)self;
}

static bool find_bells(struct mpi_transport *mpi, ud_error *error) {
    int neighbours[MAX_RANKS], count;
    if (!CALL(MPI_Comm_size, mpi->host, &count) ||
        !CALL(MPI_Allgather, &mpi->transport.rank, 1, MPI_INT, neighbours, 1, MPI_INT, mpi->host))
        return false;
    for (int i = 0; i < count; i++) {
        MPI_Aint size;
        int unit;
        char *memory;
        if (!CALL(MPI_Win_shared_query, mpi->window, i, &size, &unit, &memory)) return false;
        mpi->bells[neighbours[i]] = (struct bell *)(memory + -(uintptr_t)memory % CACHE_LINE);
    }
    return true;
}

/* The memory is a new mapping, which holds zeros. */
static bool share_bells(struct mpi_transport *mpi, ud_error *error) {
    void *own;
    return CALL(MPI_Comm_split_type, MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &mpi->host) &&
           CALL(MPI_Win_allocate_shared, (BELLS_PER_RANK + 1) * sizeof(struct bell), 1, MPI_INFO_NULL,
                mpi->host, &own, &mpi->window) &&
           find_bells(mpi, error);
}

static bool has_started(void) {
    int started = 0;
    MPI_Initialized(&started);
    return started;
}

static bool start(struct transport *transport, ud_error *error) {
    int level;
    if (!CALL(MPI_Init_thread, NULL, NULL, MPI_THREAD_SERIALIZED, &level) ||
        !CALL(MPI_Comm_set_errhandler, MPI_COMM_WORLD, MPI_ERRORS_RETURN) ||
        !CALL(MPI_Comm_rank, MPI_COMM_WORLD, &transport->rank) ||
        !CALL(MPI_Comm_size, MPI_COMM_WORLD, &transport->size))
        return false;
    if (level < MPI_THREAD_SERIALIZED)
        return FAIL(error, UD_ERR_UNSUPPORTED, "this MPI was built without threads; use one that has them");
    return transport->size <= MAX_RANKS ||
           FAIL(error, UD_ERR_INVALID, "%d ranks were started, but %d is the most", transport->size,
                MAX_RANKS);
}

static struct transport *open_transport(ud_error *error) {
    static struct mpi_transport mpi; /* as MPI itself, there is one for the life of the process */
    mpi.transport = (struct transport){
        .bells = mpi.bells, .send = start_send, .receive = start_receive, .test = test, .abandon = abandon};
    return start(&mpi.transport, error) && share_bells(&mpi, error) ? &mpi.transport : NULL;
}

static void close_transport(struct transport *transport) {
    struct mpi_transport *mpi = (struct mpi_transport *)transport;
    MPI_Win_free(&mpi->window);
    MPI_Comm_free(&mpi->host);
    MPI_Finalize();
}

__attribute__((visibility("default"))) const struct mpi_module updraft_mpi_module = {
    UPDRAFT_VERSION, MPICH_PROGRAMS, has_started, open_transport, close_transport};
