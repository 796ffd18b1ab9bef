// The back end behind each choice of device.
#pragma once

#include <memory>

#include "engine/setup/options.h"
#include "ops/backend.h"

namespace sapwood {

struct BackendChoice {
  const char* name;
  std::unique_ptr<Backend> (*make)(const BackendOptions&);
};

// `device` is not kAuto.
BackendChoice backend_for(Device device);

}  // namespace sapwood
