/* What is behind the public ud_options. */
#pragma once

#include "settings/settings.h"

struct ud_options {
    struct settings settings;
    _Atomic bool cancelled;
};
