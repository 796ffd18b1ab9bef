// What a chat template understands, found by rendering small conversations once at load.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "base/json.h"
#include "text/template/jinja/syntax.h"

namespace sapwood {

class Dialect {
 public:
  Dialect(std::string source, const jinja::Block& program, const Json& special_tokens);

  // Whether the template has `role` as a string, as Llama's has "ipython".
  bool names_role(std::string_view role) const;

  bool has_developer_role() const { return has_developer_role_; }

  // Whether it renders a list of text parts for `role`, rather than printing or dropping the list.
  bool reads_parts(std::string_view role) const;

 private:
  std::string source_;
  bool has_developer_role_ = false;
  std::vector<std::string> roles_with_parts_;
};

}  // namespace sapwood
