#include "engine/adapter_library.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "base/json.h"
#include "base/log.h"

namespace sapwood {
namespace {

constexpr int kUsualMaxRank = 64;

Error blame(const AdapterSource& source, const StartupError& error) {
  return invalid("the LoRA adapter '{}' cannot be loaded from {}: {}", source.name, source.path,
                 error.what());
}

Error not_loaded(std::string_view name) {
  return invalid("no LoRA adapter named '{}' is loaded", name);
}

}  // namespace

std::optional<AdaptationOptions> choose_adaptation(const AdapterOptions& options) {
  if (!options.any()) {
    if (options.max_rank || options.max_on_host || !options.targets.empty()) {
      throw StartupError(
          "--max-lora-rank, --max-host-loras and --lora-target-modules need --enable-lora");
    }
    return std::nullopt;
  }
  if (options.max_on_host.value_or(options.max_on_device) < options.max_on_device) {
    throw StartupError("--max-host-loras must be at least --max-device-loras, which is {}",
                       options.max_on_device);
  }
  AdaptationOptions chosen{.max_rank = options.sources.empty() ? kUsualMaxRank : 0,
                           .device_adapters = options.max_on_device};
  for (const AdapterSource& source : options.sources) {
    try {
      for (const auto& [name, module] : open_peft_adapter(source.path)) {
        chosen.max_rank = std::max(chosen.max_rank, module.rank());
        std::ranges::move(targets_of(name), std::inserter(chosen.targets, chosen.targets.end()));
      }
    } catch (const StartupError& error) {
      throw StartupError("{}", blame(source, error).message);
    }
  }
  chosen.max_rank = options.max_rank.value_or(chosen.max_rank);
  if (!options.targets.empty()) {
    chosen.targets.clear();
    for (const std::string& target : options.targets) {
      chosen.targets.insert(target_of(target));
    }
    chosen.must_exist = !chosen.targets.contains(AdaptationOptions::kAll);
  }
  return chosen;
}

AdapterLibrary::AdapterLibrary(const AdapterOptions& options, AdapterShape shape)
    : shape_(std::move(shape)),
      max_on_device_(options.max_on_device),
      max_on_host_(options.max_on_host) {
  for (const AdapterSource& source : options.sources) {
    if (const Status loaded = load(source); !loaded) {
      throw StartupError("{}", loaded.error().message);
    }
  }
}

Status AdapterLibrary::load(const AdapterSource& source) {
  const Result<std::shared_ptr<const Adapter>> adapter = read(source);
  const std::scoped_lock lock(mutex_);
  if (Status room = check_room(source); !room) {
    return room;
  }
  if (!adapter) {
    return adapter.error();
  }
  keep(entries_.emplace_back(Entry{source, (*adapter)->identity}), *adapter);
  log_info("loaded the LoRA adapter {}, {}", Json(source.name).dump(),
           format_bytes(std::ssize((*adapter)->image)));
  return Ok{};
}

Status AdapterLibrary::unload(std::string_view name) {
  const std::scoped_lock lock(mutex_);
  if (std::erase_if(entries_, [&](const Entry& entry) { return entry.source.name == name; }) == 0) {
    return not_loaded(name);
  }
  return Ok{};
}

std::vector<AdapterSource> AdapterLibrary::list() const {
  const std::scoped_lock lock(mutex_);
  std::vector<AdapterSource> sources(entries_.size());
  std::ranges::transform(entries_, sources.begin(), &Entry::source);
  return sources;
}

bool AdapterLibrary::has(std::string_view name) const {
  const std::scoped_lock lock(mutex_);
  return std::ranges::any_of(entries_,
                             [&](const Entry& entry) { return entry.source.name == name; });
}

Result<std::shared_ptr<const Adapter>> AdapterLibrary::find(std::string_view name) {
  std::unique_lock lock(mutex_);
  Entry* entry = entry_of(name);
  if (entry == nullptr) {
    return not_loaded(name);
  }
  entry->last_use = ++uses_;
  if (entry->adapter) {
    return entry->adapter;
  }
  const Entry wanted = *entry;
  lock.unlock();
  Result<std::shared_ptr<const Adapter>> adapter = read(wanted.source);
  if (adapter && (*adapter)->identity != wanted.identity) {
    return invalid("the files of the LoRA adapter '{}' have changed; unload it, and load it again",
                   name);
  }
  lock.lock();
  entry = entry_of(name);
  if (adapter && entry != nullptr && entry->identity == wanted.identity) {
    keep(*entry, *adapter);
  }
  return adapter;
}

Result<std::shared_ptr<const Adapter>> AdapterLibrary::read(const AdapterSource& source) const {
  try {
    return std::make_shared<const Adapter>(open_peft_adapter(source.path), shape_, source.pinned);
  } catch (const StartupError& error) {
    return blame(source, error);
  }
}

AdapterLibrary::Entry* AdapterLibrary::entry_of(std::string_view name) {
  const auto found =
      std::ranges::find_if(entries_, [&](const Entry& entry) { return entry.source.name == name; });
  return found == entries_.end() ? nullptr : &*found;
}

Status AdapterLibrary::check_room(const AdapterSource& source) {
  if (source.name.empty()) {
    return invalid("a LoRA adapter needs a name");
  }
  if (entry_of(source.name) != nullptr) {
    return invalid("a LoRA adapter named '{}' is loaded already", source.name);
  }
  const auto pinned =
      std::ranges::count_if(entries_, [](const Entry& entry) { return entry.source.pinned; });
  if (source.pinned && pinned + 1 >= max_on_device_) {
    return invalid("'{}' cannot be pinned: one of the {} of --max-device-loras must stay free",
                   source.name, max_on_device_);
  }
  return Ok{};
}

// Makes room by dropping the one that has gone unused for longest.
void AdapterLibrary::keep(Entry& entry, std::shared_ptr<const Adapter> adapter) {
  entry.adapter = std::move(adapter);
  entry.last_use = ++uses_;
  int held = 0;
  Entry* oldest = nullptr;
  for (Entry& each : entries_) {
    held += each.adapter ? 1 : 0;
    if (each.adapter && !each.source.pinned &&
        (oldest == nullptr || each.last_use < oldest->last_use)) {
      oldest = &each;
    }
  }
  if (oldest != nullptr && held > max_on_host_.value_or(held)) {
    oldest->adapter = nullptr;
  }
}

}  // namespace sapwood
