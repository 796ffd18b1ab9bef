// The routes that attach, detach, describe and clear the cache's storage tier.
#include <algorithm>
#include <array>
#include <functional>

#include "engine/tiers/tiered_cache.h"
#include "server/api/routes.h"
#include "server/api/settings.h"
#include "server/responses.h"

namespace sapwood {
namespace {

constexpr size_t kMaxSettingsBytes = 64 << 10;

// In the order of their enumerations.
using Names = std::array<std::string_view, 3>;
constexpr Names kPrefetchPolicies = {"best_effort", "wait_complete", "timeout"};
constexpr Names kWritePolicies = {"write_through", "write_through_selective", "write_back"};

template <class Policy>
void read_policy(Fields& fields, std::string_view name, const Names& names, Policy& policy) {
  if (const auto chosen = fields.optional_one_of(name, {names[0], names[1], names[2]})) {
    policy = static_cast<Policy>(std::ranges::find(names, *chosen) - names.begin());
  }
}

void read_settings(Fields& fields, Json& settings) {
  constexpr std::string_view kName = "hicache_storage_backend_extra_config_json";
  if (const std::optional<std::string> text = fields.text(kName, kMaxSettingsBytes)) {
    Result<Json> parsed = Json::parse(*text);
    if (parsed && parsed->is_object()) {
      settings = *std::move(parsed);
    } else {
      fields.fail(kName, "must be the text of a JSON object");
    }
  }
}

bool names_code_to_run(const StorageOptions& storage) {
  return storage.backend == "dynamic" || !storage.settings["library"].is_null() ||
         !storage.settings["python"].is_null();
}

// Each replica has its own tiers, and all have the same store and policies.
using Tiers = std::vector<TieredCache*>;

Result<Tiers> find_tiers(const Call& call, bool needs_idle) {
  Tiers tiers = call.service.engine.tiers();
  if (tiers.empty()) {
    return invalid("there is no storage tier; start the server with --enable-hierarchical-cache");
  }
  const EngineLoad load = call.service.engine.load();
  if (needs_idle && load.running_requests + load.waiting_requests > 0) {
    return invalid("the storage back end cannot change while requests are running or waiting");
  }
  return tiers;
}

// To all or none. Only opening the store can fail after it has worked for the first.
Status attach(const Tiers& tiers, const TierOptions& options) {
  for (TieredCache* replica : tiers) {
    if (Status attached = replica->attach(options.storage, options.write_policy); !attached) {
      std::for_each(tiers.begin(), std::ranges::find(tiers, replica),
                    std::mem_fn(&TieredCache::detach));
      return attached;
    }
  }
  return Ok{};
}

HttpResponse describe(const TierOptions& options) {
  const StorageOptions& storage = options.storage;
  const bool is_attached = !storage.backend.empty();
  return json_response(Json::object({
      {"hicache_storage_backend", is_attached ? Json(storage.backend) : Json()},
      {"hicache_storage_backend_extra_config",
       is_attached ? Json(storage.public_settings().dump()) : Json()},
      {"hicache_storage_prefetch_policy", kPrefetchPolicies[static_cast<int>(storage.prefetch)]},
      {"hicache_write_policy", kWritePolicies[static_cast<int>(options.write_policy)]},
  }));
}

}  // namespace

Result<HttpResponse> routes::describe_storage(Call& call) {
  const Result<Tiers> tiers = find_tiers(call, /*needs_idle=*/false);
  return describe(tiers ? tiers->front()->options() : TierOptions());
}

Result<HttpResponse> routes::attach_storage(Call& call) {
  const Result<Tiers> tiers = find_tiers(call, /*needs_idle=*/true);
  if (!tiers) {
    return tiers.error();
  }
  TierOptions options = tiers->front()->options();
  StorageOptions& storage = options.storage;
  storage.backend = call.fields.required_text("hicache_storage_backend", kMaxNameBytes);
  read_settings(call.fields, storage.settings);
  read_policy(call.fields, "hicache_storage_prefetch_policy", kPrefetchPolicies, storage.prefetch);
  read_policy(call.fields, "hicache_write_policy", kWritePolicies, options.write_policy);
  if (call.fields.failed()) {
    return call.fields.error();
  }
  if (names_code_to_run(storage) && call.service.options.admin_api_key.empty()) {
    return error_response(403,
                          "a store that names a library or a program can be attached only if the "
                          "server was started with --admin-api-key");
  }
  if (const Status attached = attach(*tiers, options); !attached) {
    return attached.error();
  }
  return describe(tiers->front()->options());
}

Result<HttpResponse> routes::detach_storage(Call& call) {
  const Result<Tiers> tiers = find_tiers(call, /*needs_idle=*/true);
  if (!tiers) {
    return tiers.error();
  }
  std::ranges::for_each(*tiers, &TieredCache::detach);
  return describe(tiers->front()->options());
}

Result<HttpResponse> routes::clear_storage(Call& call) {
  const Result<Tiers> tiers = find_tiers(call, /*needs_idle=*/false);
  if (!tiers) {
    return tiers.error();
  }
  for (TieredCache* replica : *tiers) {
    if (const Status cleared = replica->clear(); !cleared) {
      return cleared.error();
    }
  }
  return text_response("Storage cleared.\n");
}

}  // namespace sapwood
