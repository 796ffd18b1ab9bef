// Failures of the machine that only a restart mends, such as a broken device.
#pragma once

#include <string_view>

namespace sapwood {

// Logs the reason and exits with status 1. It runs no destructor, which could wait for the device,
// and dumps no core, for which clients would wait as long as the cache takes to write.
[[noreturn]] void exit_at_once(std::string_view reason);

// From now on an exception that no thread catches ends in `exit_at_once`, and a file that passes
// the limit on its size is an error of that write, as on a full disk, and not a silent death.
void explain_fatal_failures();

}  // namespace sapwood
