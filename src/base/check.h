// Invariants. A broken one is a bug in Sapwood, so it aborts, in release builds too.
#pragma once

namespace sapwood {

[[noreturn]] void check_failed(const char* condition, const char* file, int line);

}  // namespace sapwood

#define SAPWOOD_CHECK(condition)                                                               \
  (__builtin_expect(!(condition), 0) ? ::sapwood::check_failed(#condition, __FILE__, __LINE__) \
                                     : void())

#define SAPWOOD_UNREACHABLE() ::sapwood::check_failed("unreachable", __FILE__, __LINE__)
