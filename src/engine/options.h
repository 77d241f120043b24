#pragma once

#include "settings/settings.h"

struct ud_options {
    struct settings settings;
};
