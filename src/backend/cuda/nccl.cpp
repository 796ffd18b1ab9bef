#include "backend/cuda/nccl.h"

#include <dlfcn.h>
#include <glob.h>

#include <cstdlib>
#include <string>
#include <vector>

#include "base/error.h"

namespace sapwood::cuda {
namespace {

// After the loader's own search: beside the toolkit that built us, in the usual place, and where
// pip puts it for the active environment.
std::vector<std::string> folder_patterns() {
  const std::string packages = "/lib/python3*/site-packages/nvidia/nccl/lib";
  const char* environment = std::getenv("VIRTUAL_ENV");
  return {SAPWOOD_CUDA_LIBRARIES, SAPWOOD_CUDA_LIBRARIES "/../../nccl/lib", "/usr/local/cuda/lib64",
          (environment != nullptr ? environment : "/usr/local") + packages};
}

void* open_library() {
  void* library = dlopen("libnccl.so.2", RTLD_LAZY);
  for (const std::string& folder : folder_patterns()) {
    glob_t found{};
    if (library == nullptr && glob((folder + "/libnccl.so.2").c_str(), 0, nullptr, &found) == 0) {
      library = dlopen(found.gl_pathv[0], RTLD_LAZY);
    }
    globfree(&found);
  }
  if (library == nullptr) {
    throw StartupError(
        "cannot find libnccl.so.2, which links ranks on several GPUs; run `pip install "
        "nvidia-nccl-cu13`, or add its folder to LD_LIBRARY_PATH");
  }
  return library;
}

Nccl load(bool is_on_one_host) {
  setenv("NCCL_RAS_ENABLE", "0", /*replace=*/0);  // a listener that nothing here uses
  if (is_on_one_host) {
    setenv("NCCL_SOCKET_IFNAME", "lo", /*replace=*/0);
  }
  void* library = open_library();
  const auto find = [library]<class Function>(Function*& function, const char* name) {
    function = reinterpret_cast<Function*>(dlsym(library, name));
    if (function == nullptr) {
      throw StartupError("libnccl.so.2 lacks {}; install release 2.18 or later", name);
    }
  };
  Nccl nccl;
  Nccl::Result (*get_version)(int*) = nullptr;
  find(get_version, "ncclGetVersion");
  get_version(&nccl.version);
  find(nccl.get_unique_id, "ncclGetUniqueId");
  find(nccl.init_rank, "ncclCommInitRank");
  find(nccl.split, "ncclCommSplit");
  find(nccl.abort, "ncclCommAbort");
  find(nccl.get_async_error, "ncclCommGetAsyncError");
  find(nccl.error_string, "ncclGetErrorString");
  find(nccl.last_error, "ncclGetLastError");
  find(nccl.all_reduce, "ncclAllReduce");
  find(nccl.send, "ncclSend");
  find(nccl.receive, "ncclRecv");
  find(nccl.group_start, "ncclGroupStart");
  find(nccl.group_end, "ncclGroupEnd");
  return nccl;
}

}  // namespace

const Nccl& Nccl::open(bool is_on_one_host) {
  static const Nccl kLibrary = load(is_on_one_host);
  return kLibrary;
}

}  // namespace sapwood::cuda
