// The flags of the host and storage tiers, and of disaggregation, which builds on them.
#include "cli/settings.h"

namespace sapwood::cli {

// clang-format off

FlagGroup tier_flags(Settings& settings) {
  TierOptions& tiers = settings.engine.tiers;
  StorageOptions& storage = tiers.storage;
  Binding storage_settings = bind::json_object(storage.settings);
  storage_settings.value = [&storage] { return storage.public_settings(); };
  return {"Cache tiers", {
    {"enable-hierarchical-cache enable-hicache", bind::toggle(tiers.enabled),
     "Keep cached prefixes in host memory too, and in a store if one is attached."},
    {"hicache-ratio", bind::number(tiers.ratio, 0.001, 100'000),
     "The host's pages over the device's. Default: 2, within three quarters of the free memory."},
    {"hicache-size", bind::number(tiers.size_gb, 0, 100'000),
     "The size of each replica's host cache in GB. If not 0, it replaces the ratio."},
    {"hicache-write-policy",
     bind::choice(tiers.write_policy,
                  {{"write_through", WritePolicy::kWriteThrough},
                   {"write_through_selective", WritePolicy::kWriteThroughSelective},
                   {"write_back", WritePolicy::kWriteBack}}),
     "When a page goes to the host: once it is computed, once it is reused, or as it is evicted."},
    {"hicache-io-backend",
     bind::choice(tiers.copies, {{"auto", TierCopies::kAuto},
                                 {"direct", TierCopies::kDirect},
                                 {"kernel", TierCopies::kKernel}}),
     "Whether the GPU's copy engine or a kernel moves pages. Auto uses a kernel only to restore."},
    {"hicache-mem-layout",
     bind::choice(tiers.order,
                  {{"page_first page_first_direct page_head page_unified", PageOrder::kPageFirst},
                   {"layer_first", PageOrder::kLayerFirst}}),
     "The order of the host's memory. Stored pages are the same with either."},
    {"hicache-storage-backend", bind::text(storage.backend, "NAME"),
     "The store behind the host cache: file, hf3fs, redis, mooncake, nixl or dynamic."},
    {"hicache-storage-backend-extra-config", storage_settings,
     "The store's settings, with call_timeout, prefetch_threshold, prefetch_timeout_base and "
     "prefetch_timeout_per_ki_token."},
    {"hicache-storage-prefetch-policy",
     bind::choice(storage.prefetch, {{"best_effort", PrefetchPolicy::kBestEffort},
                                     {"wait_complete", PrefetchPolicy::kWaitComplete},
                                     {"timeout", PrefetchPolicy::kTimeout}}),
     "How long a request waits for stored pages: not at all, until they are in, or to a deadline."},
  }};
}

FlagGroup peer_flags(Settings& settings) {
  TierOptions& tiers = settings.engine.tiers;
  PeerOptions& peer = tiers.peer;
  Binding mode = bind::choice(peer.role, {{"null", Handoff::kNone},
                                          {"prefill", Handoff::kPrefill},
                                          {"decode", Handoff::kDecode}});
  mode.assign = [&tiers, choose = mode.assign](std::string_view word) {
    Status chosen = choose(word);
    tiers.enabled |= tiers.peer.role != Handoff::kNone;
    return chosen;
  };
  return {"Disaggregation", {
    {"disaggregation-mode", mode,
     "This server's part in a pair. Either turns on the host cache, through which pages pass."},
    {"disaggregation-transfer-backend",
     bind::choice(peer.transport, {{"tcp mooncake_tcp", PeerOptions::Transport::kTcp},
                                   {"nixl", PeerOptions::Transport::kNixl}}),
     "How pages travel: over TCP, or through NIXL, whose UCX may listen on every interface."},
    {"disaggregation-nixl-library", bind::text(peer.nixl_library, "PATH"),
     "NIXL's C API."},
    {"disaggregation-bootstrap-port", bind::integer(peer.port, 1, 65535),
     "Where a prefill server listens for decode servers, on its --host."},
    {"disaggregation-timeout", bind::number(peer.timeout_seconds, 0.01, 86'400),
     "Seconds that either side of a request waits for the other."},
    {"disaggregation-decode-enable-offload-kvcache", bind::toggle(peer.offloads),
     "Insist that a decode server writes its pages to a store, as it does whenever it has one."},
  }};
}

// clang-format on

}  // namespace sapwood::cli
