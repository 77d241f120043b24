#include "cli/meter.h"

#include <math.h>
#include <stdio.h>
#include <unistd.h>

#include "base/clock.h"
#include "checkpoint/hub/progress.h"

#define REDRAW_SECONDS 0.1
#define LOG_SECONDS 10.0

void meter_update(void *context, uint64_t done, uint64_t total) {
    struct meter *meter = context;
    const bool on_terminal = isatty(STDERR_FILENO);
    const double now = clock_seconds(), share = total ? (double)done / (double)total : 1;
    if (!log_enabled(&meter->logger, LOG_WARNING)) return;
    if (done >= total) {
        meter_erase(meter);
        return;
    }
    if (meter->started_at == 0)
        meter->started_at = now;
    else if (now - meter->shown_at < (on_terminal ? REDRAW_SECONDS : LOG_SECONDS))
        return;
    meter->shown_at = now;

    char whole[48], left[48] = "", line[160];
    if (meter->unit)
        snprintf(whole, sizeof whole, "%llu %s", (unsigned long long)total, meter->unit);
    else
        snprintf(whole, sizeof whole, "%s", progress_size_text((double)total).text);
    if (done && now > meter->started_at)
        snprintf(left, sizeof left, ", %.0f s left", ceil((now - meter->started_at) * (1 / share - 1)));
    snprintf(line, sizeof line, "%s: %d%% of %s%s", meter->activity, (int)(100 * share), whole, left);
    static const char cells[] = "####################....................";
    const int width = (int)sizeof cells / 2;
    if (on_terminal && meter->bar)
        fprintf(stderr, "\r[%.*s] %s\033[K", width, cells + width - (int)(width * share), line);
    else if (on_terminal)
        fprintf(stderr, "\r%s\033[K", line);
    else
        log_line(&(struct logger){LOG_INFO}, LOG_INFO, "%s", line);
    meter->drawn = on_terminal;
}

void meter_erase(struct meter *meter) {
    if (meter->drawn) fputs("\r\033[K", stderr);
    if (meter->drawn) meter->shown_at = 0; /* so that the next update draws it again */
    meter->drawn = false;
}
