#include "engine/setup/backends.h"

#include "backend/cpu/backend.h"
#include "backend/cuda/backend.h"
#include "backend/ref/backend.h"

namespace sapwood {

BackendChoice backend_for(Device device) {
  switch (device) {
    case Device::kCuda:
      return {"cuda", cuda::make_backend};
    case Device::kCpu:
      return {"cpu", cpu::make_backend};
    case Device::kRef:
      return {"ref", ref::make_backend};
    case Device::kAuto:
      break;
  }
  SAPWOOD_UNREACHABLE();
}

}  // namespace sapwood
