/* What torch.save writes: a zip archive with a pickle in it, or the older run of pickles. */
#include "fuzz/model_checks.h"

bool fuzz_pickle(const struct input *input, ud_error *error) {
    scratch_write_parts(input, (const char *const[]){"pytorch_model.bin", "config.json", NULL});
    return check_weights(input, error);
}
