/* Exchanges among a group of ranks, on any device: by its own collectives if it has them, and otherwise
 * through the host's memory. The device that is passed after opening may be a fallback around the first.
 *
 * As on a device, work returns nothing, and link_check tells of a failure. On the host, a rank that has
 * failed still takes part, so that no other waits for it. A device's own collectives may end all the ranks
 * instead. */
#pragma once

#include "device/device.h"

struct link;

struct link_traffic {
    uint64_t collectives; /* rounds that this rank took part in */
    uint64_t bytes;       /* that it sent to others, with values counted as float32 or as int8 */
};

/* All ranks of `comm` call it at once. */
struct link *link_open(struct device *device, struct comm_group *comm, const struct logger *logger,
                       ud_error *error);
void link_close(struct link *link);

/* For buffers of up to this many values. */
bool link_reserve(struct link *link, size_t values, ud_error *error);

/* Whether exchanges are queued on the device, and so can be part of a recording. */
bool link_is_on_device(const struct link *link);

void link_exchange(struct link *link, struct device *device, const struct exchange_op *op);

/* During a deferred exchange, once it is known: only so many of the rows from `rank` matter. */
void link_trim(struct link *link, int rank, int rows);

/* Ends a deferred exchange. */
void link_finish(struct link *link, struct device *device);

/* An all-gather of the host's numbers. Rank r's are those from edges[r] up to edges[r + 1], and this rank's
 * are in place already. During a deferred exchange it is part of that round. */
void link_share(struct link *link, int32_t *numbers, const int *edges);

/* Notes a failure of the caller's own, in the middle of a step. */
void link_fail(struct link *link, const ud_error *error);

/* Reports the first failure since the last check. */
bool link_check(struct link *link, ud_error *error);

struct link_traffic link_traffic(const struct link *link);
