#include "checkpoint/hub/progress.h"

#include <stdio.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/utf8.h"

#define REDRAW_SECONDS 0.1
#define LOG_SECONDS 10.0
#define LOGGED_BYTES 10000000 /* the start of a smaller file is not worth a line */

struct size_text progress_size_text(double bytes) {
    static const char *const units[] = {"B", "kB", "MB", "GB", "TB", "PB", "EB"};
    size_t unit = 0;
    for (; bytes >= 999.95 && unit + 1 < COUNT_OF(units); unit++) bytes /= 1000;
    struct size_text size;
    snprintf(size.text, sizeof size.text, "%.*f %s", unit > 0, bytes, units[unit]);
    return size;
}

static bool is_watched(const struct logger *logger) {
    return log_enabled(logger, LOG_WARNING) && isatty(STDERR_FILENO);
}

enum log_level progress_level(const struct logger *logger) {
    return is_watched(logger) && !log_enabled(logger, LOG_INFO) ? LOG_WARNING : LOG_INFO;
}

/* A line that wrapped could not be redrawn, so it is cut to the terminal's width. */
static void draw(struct progress *progress, char *line, size_t capacity) {
    struct winsize window;
    size_t width = ioctl(STDERR_FILENO, TIOCGWINSZ, &window) == 0 && window.ws_col ? window.ws_col : 80;
    line[MIN(width, capacity) - 1] = '\0';
    utf8_make_printable(line);
    fprintf(stderr, "\r%s\033[K", line);
    progress->drawn = true;
}

static void show(struct progress *progress, uint64_t done, double now) {
    double total = (double)progress->total, seconds = now - progress->started_at;
    char rate[32] = "", line[256];
    if (done > progress->start && seconds > 0)
        snprintf(rate, sizeof rate, ", %s/s",
                 progress_size_text((double)(done - progress->start) / seconds).text);
    snprintf(line, sizeof line, "downloading %.150s: %d%% of %s%s", progress->name,
             total > 0 ? (int)(100 * (double)done / total) : 100, progress_size_text(total).text, rate);
    if (progress->on_terminal)
        draw(progress, line, sizeof line);
    else
        log_line(progress->logger, LOG_INFO, "%s", line);
    progress->shown_at = now;
}

void progress_begin(struct progress *progress, const struct logger *logger, const char *name, uint64_t done,
                    uint64_t total) {
    *progress = (struct progress){.logger = logger,
                                  .name = name,
                                  .start = done,
                                  .total = total,
                                  .started_at = clock_seconds(),
                                  .on_terminal = is_watched(logger)};
    progress->shown_at = progress->started_at;
    if (progress->on_terminal || total >= LOGGED_BYTES) show(progress, done, progress->started_at);
}

void progress_update(struct progress *progress, uint64_t done) {
    double now = clock_seconds();
    if (now - progress->shown_at >= (progress->on_terminal ? REDRAW_SECONDS : LOG_SECONDS))
        show(progress, done, now);
}

void progress_erase(struct progress *progress) {
    if (progress->drawn) fputs("\r\033[K", stderr);
    progress->drawn = false;
}
