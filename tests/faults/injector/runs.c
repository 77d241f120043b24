/* Runs the program's main in a new child for each byte that arrives on the line. That spares each run the
 * dynamic linker, and keeps addresses the same. The answers are the child's id and then its status. */
#include <dlfcn.h>
#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "injector.h"

enum { DESCRIPTORS_SEEN = 64 };

typedef int main_function(int argc, char **argv, char **environment);
typedef int start_function(main_function *main, int argc, char **argv, void *init, void *finish,
                           void *finish_linker, void *stack_end);

struct control *control;
static main_function *program_main;

static int descriptor_in(const char *variable) {
    const char *value = getenv(variable);
    if (!value) abort();
    return (int)strtol(value, NULL, 10);
}

static int count_descriptors(void) {
    int count = 0;
    for (int file = 0; file < DESCRIPTORS_SEEN; file++) count += fcntl(file, F_GETFD) >= 0;
    return count;
}

static int run(struct control *shared, int argc, char **argv, char **environment) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    const int descriptors = count_descriptors();
    stack_begins_at(__builtin_frame_address(0));
    control = shared;
    const int status = program_main(argc, argv, environment);
    control->descriptors = count_descriptors() - descriptors;
    return status;
}

static void tell(int line, int number) {
    if (write(line, &number, sizeof number) != sizeof number) abort();
}

static int run_on_demand(int argc, char **argv, char **environment) {
    const int line = descriptor_in("FAULTS_LINE"), file = descriptor_in("FAULTS_CONTROL");
    struct control *shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (shared == MAP_FAILED) abort();
    modules_find();
    for (char byte; read(line, &byte, 1) == 1;) {
        const pid_t child = fork();
        if (child == 0) return run(shared, argc, argv, environment);
        int status;
        tell(line, child);
        if (child < 0 || waitpid(child, &status, 0) != child) abort();
        tell(line, status);
    }
    _exit(EXIT_SUCCESS);
}

// NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp): glibc calls main through this
start_function __libc_start_main;

int __libc_start_main(main_function *main, int argc, char **argv, void *init, void *finish,
                      void *finish_linker, void *stack_end) {
    start_function *start = (start_function *)dlsym(RTLD_NEXT, "__libc_start_main");
    program_main = main;
    return start(run_on_demand, argc, argv, init, finish, finish_linker, stack_end);
}
// NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp)
