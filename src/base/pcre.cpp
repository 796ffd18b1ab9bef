#include "base/pcre.h"

#include <array>
#include <new>

namespace sapwood::pcre {
namespace {

template <class T>
Owned<T> own(T* object, void (*release)(T*)) {
  if (object == nullptr) {
    throw std::bad_alloc();
  }
  return {object, release};
}

}  // namespace

Result<Owned<pcre2_code>> compile(std::string_view pattern, uint32_t options) {
  int error = 0;
  size_t offset = 0;
  pcre2_code* const code =
      pcre2_compile(units_of(pattern), pattern.size(), options, &error, &offset, nullptr);
  if (code == nullptr) {
    std::array<char, 256> message{};
    pcre2_get_error_message(error, reinterpret_cast<PCRE2_UCHAR*>(message.data()), message.size());
    return invalid("{} at byte {}", message.data(), offset);
  }
  return own(code, pcre2_code_free);
}

Owned<pcre2_match_data> make_match_data() {
  return own(pcre2_match_data_create(1, nullptr), pcre2_match_data_free);
}

Owned<pcre2_match_context> make_match_context() {
  return own(pcre2_match_context_create(nullptr), pcre2_match_context_free);
}

}  // namespace sapwood::pcre
