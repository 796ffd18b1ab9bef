// Brings files of one commit into the cache. A file appears there whole and verified or not at
// all, whenever the process is killed and however many others download it at the same time.
#pragma once

#include <string>
#include <vector>

#include "checkpoint/hub/settings.h"

namespace sapwood::hub {

// Makes no request for a file that the commit's snapshot has already.
void download_files(const Settings& settings, const std::string& id, const std::string& commit,
                    std::vector<std::string> names);

}  // namespace sapwood::hub
