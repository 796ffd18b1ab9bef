// A scheme that announces one format for every projection that no skip list names.
#pragma once

#include "checkpoint/schemes/module_list.h"
#include "checkpoint/schemes/scheme.h"

namespace sapwood {

class UniformScheme : public Scheme {
 public:
  std::optional<WeightFormat> announced_format(const std::string& name,
                                               const Shape& shape) const final {
    return is_projection(name, shape) && !skipped_.contains(name) ? std::optional(format_)
                                                                  : std::nullopt;
  }

 protected:
  UniformScheme(const Config& settings, const WeightFormat& format)
      : format_(format), skipped_(skipped_modules(settings)) {}

  WeightFormat format_;  // which a constructor may still fit to the settings

 private:
  ModuleList skipped_;
};

}  // namespace sapwood
