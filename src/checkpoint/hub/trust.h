/* Which certificate authorities a transfer trusts. */
#pragma once

#include <curl/curl.h>

#include "settings/settings.h"

/* Those that the settings name, else libcurl's own choice, else this system's. The last matters in a wheel,
 * whose libcurl was built for another distribution. */
CURLcode trust_apply(CURL *curl, const struct hub_settings *settings);
