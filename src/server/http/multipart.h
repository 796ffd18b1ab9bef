// Reads a multipart/form-data body (RFC 7578), which is how files are uploaded.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/error.h"

namespace sapwood {

struct FormPart {
  std::string name;
  std::optional<std::string> filename;
  std::string_view content;  // within the body
};

Result<std::vector<FormPart>> parse_form(std::string_view content_type, std::string_view body);

}  // namespace sapwood
