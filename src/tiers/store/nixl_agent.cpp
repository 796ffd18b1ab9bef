#include "tiers/store/nixl_agent.h"

#include <dlfcn.h>

#include <cstdlib>

namespace sapwood::nixl {
namespace {

// Every function returns one of these, or a negative error.
constexpr int kSuccess = 0;
constexpr int kInProgress = 1;

// As NIXL lays it out. All zeros turn off its threads, its listener, its locks and its telemetry.
struct AgentConfig {
  bool progress_thread = false;
  bool listener_thread = false;
  int listener_port = 0;
  int synchronization = 0;
  unsigned workers = 0;
  uint64_t progress_delay_us = 0;
  uint64_t listener_delay_us = 0;
  bool telemetry = false;
};

Error failure(std::string_view action, int status) {
  return {.message = sapwood::format("NIXL failed to {} (status {})", action, status),
          .kind = ErrorKind::kUnavailable};
}

}  // namespace

// The wheel has no headers. Each member is the function nixl_capi_NAME, with handles as void*.
struct Agent::Api {
  explicit Api(void* library) : library(library) {}

  template <class... Arguments>
  struct Function {
    Function(Api& api, std::string_view name) {
      const std::string symbol = sapwood::format("nixl_capi_{}", name);
      call = reinterpret_cast<int (*)(Arguments...)>(dlsym(api.library, symbol.c_str()));
      if (call == nullptr) {
        api.missing = symbol;
      }
    }
    int operator()(Arguments... arguments) const { return call(arguments...); }

    int (*call)(Arguments...);
  };

  void* library;
  std::string missing;

  Function<const char*, const AgentConfig*, void**> create_agent{*this, "create_configured_agent"};
  Function<void*> destroy_agent{*this, "destroy_agent"};
  Function<void**> create_params{*this, "create_params"};
  Function<void*, const char*, const char*> params_add{*this, "params_add"};
  Function<void*> destroy_params{*this, "destroy_params"};
  Function<void*, const char*, void*, void**> create_backend{*this, "create_backend"};
  Function<void*> destroy_backend{*this, "destroy_backend"};
  Function<void*, void**, size_t*> get_local_md{*this, "get_local_md"};
  Function<void*, const void*, size_t, char**> load_remote_md{*this, "load_remote_md"};

  Function<Memory, void**> create_reg_dlist{*this, "create_reg_dlist"};
  Function<void*, uintptr_t, size_t, uint64_t, const void*, size_t> reg_dlist_add_desc{
      *this, "reg_dlist_add_desc"};
  Function<void*> destroy_reg_dlist{*this, "destroy_reg_dlist"};
  Function<void*, void*, void*> register_mem{*this, "register_mem"};
  Function<void*, void*, void*> deregister_mem{*this, "deregister_mem"};

  Function<Memory, void**> create_xfer_dlist{*this, "create_xfer_dlist"};
  Function<void*, uintptr_t, size_t, uint64_t> xfer_dlist_add_desc{*this, "xfer_dlist_add_desc"};
  Function<void*> destroy_xfer_dlist{*this, "destroy_xfer_dlist"};
  Function<void*, Direction, void*, void*, const char*, void**, void*> create_xfer_req{
      *this, "create_xfer_req"};
  Function<void*, void*, void*> post_xfer_req{*this, "post_xfer_req"};
  Function<void*, void*> get_xfer_status{*this, "get_xfer_status"};
  Function<void*, void*> release_xfer_req{*this, "release_xfer_req"};
  Function<void*> destroy_xfer_req{*this, "destroy_xfer_req"};
};

Result<std::unique_ptr<Agent>> Agent::create(const AgentOptions& options) {
  // Never unloaded: its plug-ins have static state.
  void* const library = dlopen(options.library.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) {
    return invalid("cannot load NIXL: {}", dlerror());
  }
  auto agent = std::make_unique<Agent>();
  agent->api_ = std::make_shared<Api>(library);
  agent->name_ = options.name;
  const Api& api = *agent->api_;
  if (!api.missing.empty()) {
    return invalid("{} lacks {}", options.library, api.missing);
  }

  // The thread sleeps until there is an event, or for this long.
  const AgentConfig config{.progress_thread = options.is_target,
                           .progress_delay_us = options.is_target ? 100'000U : 0};
  void* handle = nullptr;
  if (const int status = api.create_agent(options.name.c_str(), &config, &handle)) {
    return failure("create an agent", status);
  }
  agent->agent_ = Handle(handle, api.destroy_agent);

  SAPWOOD_CHECK(api.create_params(&handle) == kSuccess);
  const Handle parameters(handle, api.destroy_params);
  for (const auto& [name, value] : options.parameters) {
    api.params_add(parameters.get(), name.c_str(), value.c_str());
  }
  if (const int status = api.create_backend(agent->agent_.get(), options.plugin.c_str(),
                                            parameters.get(), &handle)) {
    return failure(sapwood::format("start the plug-in {}", options.plugin), status);
  }
  agent->backend_ = Handle(handle, api.destroy_backend);
  return agent;
}

Result<Agent::Handle> Agent::register_extents(const Extents& extents) {
  void* list = nullptr;
  SAPWOOD_CHECK(api_->create_reg_dlist(extents.memory, &list) == kSuccess);
  const Handle owner(list, api_->destroy_reg_dlist);
  for (const Extent& extent : extents.list) {
    api_->reg_dlist_add_desc(list, extent.address, extent.bytes, extent.device, nullptr, 0);
  }
  if (const int status = api_->register_mem(agent_.get(), list, nullptr)) {
    return failure("register memory", status);
  }
  return Handle(list,
                [this, owner](void*) { api_->deregister_mem(agent_.get(), owner.get(), nullptr); });
}

Result<std::string> Agent::metadata() {
  void* data = nullptr;
  size_t bytes = 0;
  if (const int status = api_->get_local_md(agent_.get(), &data, &bytes)) {
    return failure("describe an agent", status);
  }
  const Handle owner(data, std::free);
  return std::string(static_cast<const char*>(data), bytes);
}

Result<std::string> Agent::meet(const std::string& metadata) {
  char* name = nullptr;
  if (const int status =
          api_->load_remote_md(agent_.get(), metadata.data(), metadata.size(), &name)) {
    return failure("reach another agent", status);
  }
  const Handle owner(name, std::free);
  return std::string(name);
}

Agent::Handle Agent::describe(const Extents& extents) const {
  void* list = nullptr;
  SAPWOOD_CHECK(api_->create_xfer_dlist(extents.memory, &list) == kSuccess);
  for (const Extent& extent : extents.list) {
    api_->xfer_dlist_add_desc(list, extent.address, extent.bytes, extent.device);
  }
  return {list, api_->destroy_xfer_dlist};
}

Result<Agent::Handle> Agent::start(Direction direction, const Extents& local, const Extents& remote,
                                   const std::string& peer) {
  void* request = nullptr;
  if (const int status =
          api_->create_xfer_req(agent_.get(), direction, describe(local).get(),
                                describe(remote).get(), peer.c_str(), &request, nullptr)) {
    return failure("prepare a transfer", status);
  }
  Handle transfer(request, [this](void* ended) {
    api_->release_xfer_req(agent_.get(), ended);
    api_->destroy_xfer_req(ended);
  });
  if (const int status = api_->post_xfer_req(agent_.get(), request, nullptr); status < 0) {
    return failure("start a transfer", status);
  }
  return transfer;
}

Result<bool> Agent::poll(const Handle& transfer) {
  const int status = api_->get_xfer_status(agent_.get(), transfer.get());
  if (status < 0) {
    return failure("complete a transfer", status);
  }
  return status != kInProgress;
}

}  // namespace sapwood::nixl
