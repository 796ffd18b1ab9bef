// What the files of a folder that many processes share have in common.
#pragma once

#include <sys/stat.h>

#include <cstdint>
#include <string>

#include "tiers/store/descriptor.h"

namespace sapwood::store {

// Pages tell what their prompts were, so other users get no access whatever the umask.
inline constexpr mode_t kFileMode = 0660;
inline constexpr mode_t kFolderMode = 0770;

// Among all the processes and hosts that share a folder.
uint64_t unique_number();

// Neither follows a link, nor blocks on a FIFO that lies there.
Descriptor open_to_read(const std::string& path);
Descriptor open_to_update(const std::string& path);  // which makes a missing file

// A new file, to write. Its folder is made if that alone is missing.
Descriptor create_file(const std::string& path);

// Locks one byte, or fails after a few seconds. `type` is F_RDLCK, F_WRLCK or F_UNLCK.
bool set_lock(const Descriptor& file, off_t byte, short type);

// Keeps the file from being evicted soon.
void note_use(const std::string& path, const struct stat& status);

}  // namespace sapwood::store
