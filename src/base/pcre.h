// PCRE2's objects with an owner. Each user matches in its own way, through the library itself.
#pragma once

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <memory>
#include <string_view>

#include "base/error.h"

namespace sapwood::pcre {

template <class T>
using Owned = std::unique_ptr<T, void (*)(T*)>;

inline PCRE2_SPTR units_of(std::string_view text) {
  return reinterpret_cast<PCRE2_SPTR>(text.data());
}

// The error says what is wrong, and at which byte.
Result<Owned<pcre2_code>> compile(std::string_view pattern, uint32_t options);

// Has room for the whole match, and none for groups.
Owned<pcre2_match_data> make_match_data();
Owned<pcre2_match_context> make_match_context();

}  // namespace sapwood::pcre
