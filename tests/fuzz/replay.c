/* fuzz_targets --target=NAME --model=FOLDER FILE...: runs each file once, and prints what became of it. */
#include <stdio.h>

#include "base/file.h"
#include "fuzz/fuzz.h"

int main(int argc, char **argv) {
    harness_start(argv);
    for (int i = 1; i < argc; i++) {
        if (argv[i][0] == '-') continue;
        ud_error error;
        struct buffer bytes = {0};
        FILE *file = fopen(argv[i], "rbe");
        CHECK(file && stream_read_bytes(file, argv[i], 1 << 30, &bytes, &error));
        fclose(file);
        printf("%s: ", argv[i]);
        fflush(stdout);
        if (harness_run((const uint8_t *)bytes.data, bytes.length, &error))
            printf("accepted\n");
        else
            printf("refused: %s\n", error.message);
        buffer_free(&bytes);
    }
    return 0;
}
