// Fetches an http(s) URL that a client has chosen.
#pragma once

#include "media/source.h"

namespace sapwood::media {

Result<std::string> download(const std::string& url, const SourceRules& rules,
                             const std::function<bool()>& is_wanted);

}  // namespace sapwood::media
