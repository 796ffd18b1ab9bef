#include "checkpoint/hub.h"

#include <algorithm>
#include <array>

#include "base/log.h"
#include "checkpoint/file.h"
#include "checkpoint/gguf/hub_name.h"
#include "checkpoint/hub/cache.h"
#include "checkpoint/hub/download.h"
#include "checkpoint/hub/retry.h"
#include "checkpoint/safetensors_folder.h"

namespace sapwood {
namespace {

namespace fs = std::filesystem;

// sentence-transformers keeps what follows a model in folders such as 1_Pooling and 2_Dense.
bool is_sentence_module(std::string_view name) {
  const bool is_numbered = name.size() > 2 && name[0] >= '1' && name[0] <= '9' && name[1] == '_';
  return name == "modules.json" || name == "sentence_bert_config.json" ||
         name == "config_sentence_transformers.json" ||
         (is_numbered && (name.ends_with("/config.json") || name.ends_with("/model.safetensors")));
}

// Whether Sapwood reads a file of this name, other than for weights.
bool describes_model(std::string_view name) {
  constexpr std::array kNames{
      "config.json",          "generation_config.json", "hf_quant_config.json",
      "tokenizer.json",       "tokenizer_config.json",  "special_tokens_map.json",
      "chat_template.jinja",  "chat_template.json",     "tiktoken.model",
      "quantize_config.json", "quant_config.json",      "preprocessor_config.json",
      "processor_config.json"};
  return std::ranges::find(kNames, name) != kNames.end() || is_sentence_module(name) ||
         (name.starts_with("additional_chat_templates/") && name.ends_with(".jinja"));
}

std::vector<std::string> shard_names(const fs::path& snapshot) {
  if (!exists(snapshot / kShardIndexName)) {
    return {std::string(kSingleShardName)};
  }
  std::vector<std::string> names;
  for (const auto& [name, tensors] : read_shard_index(snapshot / kShardIndexName)) {
    names.push_back(name);
  }
  return names;
}

// A model that is named by its id on the hub.
class HubModel {
 public:
  HubModel(const ModelLocator& locator, const gguf::HubName& name)
      : name_(name),
        id_(name.repository),
        revision_(locator.revision.empty() ? "main" : locator.revision),
        needs_weights_(locator.needs_weights),
        check_before_weights_(locator.check_before_weights),
        more_files_(locator.more_files),
        cache_(settings_.cache_folder, id_) {
    if (!stays_inside_folder(revision_)) {
      throw StartupError("--revision {} is no branch, tag or commit", revision_);
    }
  }

  fs::path resolve() const {
    const Result<fs::path> cached = find_cached();
    if (settings_.offline) {
      if (!cached) {
        throw StartupError("HF_HUB_OFFLINE is set, and {}", cached.error().message);
      }
      return *cached;
    }
    try {
      hub::Repository repository(settings_, id_);
      const auto list = [&] { return repository.list(revision_); };
      // With a copy at hand, a hub that is down is not worth waiting for.
      return download(cached ? list() : hub::with_retries(list));
    } catch (const hub::HubError& error) {
      if (cached) {
        log_warning("using the cached copy of {}, because {}", id_, error.what());
        return *cached;
      }
      if (error.may_pass()) {
        throw StartupError("{}; and {}", error.what(), cached.error().message);
      }
      throw;
    }
  }

 private:
  Result<fs::path> find_cached() const {
    const std::optional<fs::path> snapshot = cache_.find_snapshot(revision_);
    if (!snapshot) {
      return invalid("{} is neither a folder nor, at revision {}, in the cache {}", id_, revision_,
                     settings_.cache_folder.string());
    }
    if (name_.names_file()) {
      return name_.find_in(*snapshot);
    }
    if (!needs_weights_) {
      return *snapshot;
    }
    for (const std::string& name : shard_names(*snapshot)) {
      if (!exists(*snapshot / name)) {
        return invalid("the cached copy in {} lacks {}", snapshot->string(), name);
      }
    }
    return *snapshot;
  }

  // The small files come first, since they say which weights are needed and whether they are of
  // any use. The revision moves last, so that an interrupted update leaves the old copy in use.
  fs::path download(const hub::Listing& listing) const {
    if (name_.names_file()) {
      const std::string file = name_.choose_from(listing.file_names);
      hub::download_files(settings_, id_, listing.commit, {file});
      cache_.record_revision(revision_, listing.commit);
      return cache_.snapshot(listing.commit) / file;
    }
    const auto lists = [&](std::string_view name) {
      return std::ranges::count(listing.file_names, name) > 0;
    };
    if (needs_weights_ && !lists(kShardIndexName) && !lists(kSingleShardName)) {
      refuse_missing_weights(id_, listing.file_names);
    }
    std::vector<std::string> small_files = listing.file_names;
    std::erase_if(small_files, [&](const std::string& name) {
      return !describes_model(name) && std::ranges::count(more_files_, name) == 0 &&
             !(needs_weights_ && name == kShardIndexName);
    });
    hub::download_files(settings_, id_, listing.commit, small_files);
    fs::path snapshot = cache_.snapshot(listing.commit);
    if (needs_weights_) {
      const std::vector<std::string> shards = shard_names(snapshot);
      const auto is_missing = [&](const std::string& name) { return !exists(snapshot / name); };
      if (check_before_weights_ && std::ranges::any_of(shards, is_missing)) {
        check_before_weights_(snapshot);
      }
      hub::download_files(settings_, id_, listing.commit, shards);
    }
    cache_.record_revision(revision_, listing.commit);
    return snapshot;
  }

  hub::Settings settings_ = hub::Settings::from_environment();
  gguf::HubName name_;
  std::string id_;
  std::string revision_;
  bool needs_weights_;
  std::function<void(const fs::path&)> check_before_weights_;
  std::vector<std::string> more_files_;
  hub::ModelCache cache_;
};

}  // namespace

fs::path resolve_model(const ModelLocator& locator) {
  fs::path path = locator.path_or_id;
  try {
    if (exists(path)) {
      return path;
    }
    const gguf::HubName name(locator.path_or_id);
    if (!hub::is_repository_id(name.repository)) {
      throw StartupError("there is no folder '{}', and a hub id has the form OWNER/NAME",
                         path.string());
    }
    return HubModel(locator, name).resolve();
  } catch (const fs::filesystem_error& error) {
    throw StartupError("cannot use {}: {}", error.path1().string(), error.code().message());
  }
}

}  // namespace sapwood
