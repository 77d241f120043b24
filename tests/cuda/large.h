/* Trials at sizes that start-up has no time for. Only these reach cuBLASLt, the wide tiles, and split keys.
 */
#pragma once

#include "device/trial/run.h"

trial_script try_many_rows, try_many_routes, try_many_experts, try_wide_rows; /* large_rows.c */
trial_script try_long_attention, try_many_patches;                            /* large_attention.c */
trial_script try_many_draws;                                                  /* large_draws.c */
