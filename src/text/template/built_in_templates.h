// The chat formats of models that are published with Python in place of a template.
#pragma once

#include <optional>
#include <string_view>

#include "text/template/template_files.h"

namespace sapwood {

std::optional<TemplateSource> find_built_in_template(std::string_view model_type);

}  // namespace sapwood
