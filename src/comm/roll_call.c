#include "comm/roll_call.h"

#include <errno.h>
#include <string.h>
#include <sys/socket.h>

/* The descriptors travel beside the bytes. */
union descriptors {
    struct cmsghdr header;
    char room[CMSG_SPACE(2 * sizeof(int))];
};

bool roll_call_send(int socket, const struct roll_call_answer *answer, ud_error *error) {
    const int passed[] = {answer->lifeline, answer->hydra};
    const size_t bytes = (answer->hydra < 0 ? 1 : 2) * sizeof(int);
    union descriptors control = {.room = ""};
    control.header =
        (struct cmsghdr){.cmsg_len = CMSG_LEN(bytes), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
    memcpy(control.room + CMSG_LEN(0), passed, bytes);
    const struct msghdr message = {.msg_iov = &(struct iovec){(void *)answer, sizeof *answer},
                                   .msg_iovlen = 1,
                                   .msg_control = &control,
                                   .msg_controllen = CMSG_SPACE(bytes)};
    return sendmsg(socket, &message, MSG_NOSIGNAL) == sizeof *answer ||
           FAIL_ERRNO(error, errno, "cannot report to the process that started this rank");
}

bool roll_call_receive(int socket, struct roll_call_answer *answer, ud_error *error) {
    union descriptors control = {.room = ""};
    struct msghdr message = {.msg_iov = &(struct iovec){answer, sizeof *answer},
                             .msg_iovlen = 1,
                             .msg_control = &control,
                             .msg_controllen = sizeof control};
    const ssize_t bytes = recvmsg(socket, &message, MSG_CMSG_CLOEXEC);
    if (bytes < 0) return FAIL_ERRNO(error, errno, "cannot hear from the ranks");
    if (bytes != sizeof *answer || message.msg_flags & (MSG_TRUNC | MSG_CTRUNC) ||
        control.header.cmsg_len < CMSG_LEN(sizeof(int)))
        return FAIL(error, UD_ERR_IO, "cannot hear from the ranks; check the limit on open files");
    int passed[] = {-1, -1};
    memcpy(passed, control.room + CMSG_LEN(0), MIN(control.header.cmsg_len - CMSG_LEN(0), sizeof passed));
    answer->lifeline = passed[0];
    answer->hydra = passed[1];
    return true;
}
