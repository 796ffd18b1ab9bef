// Gives each scheduler its executor, whichever hosts hold the ranks.
#pragma once

#include <atomic>
#include <memory>
#include <string>

#include "engine/hosts/open_requests.h"
#include "engine/setup/assembly.h"
#include "exec/mesh/ranks.h"

namespace sapwood {

// Some weights, and how they are to run.
struct ModelSupply {
  const EngineOptions& options;
  const ModelFiles& files;
  const Setup& setup;
  const Checkpoint& weights;
};

// Safe to use from many threads. It must outlive the executors. Loading throws a StartupError.
class Crews {
 public:
  // All hosts make theirs at once, since that links their GPUs.
  Crews(const EngineOptions& options, const ModelFiles& files);
  // With other hosts, whose failure ends the requests in `open`.
  Crews(const EngineOptions& options, const ModelFiles& files, Network* network,
        OpenRequests* open);

  const Ranks& ranks() const { return ranks_; }
  OpenRequests* open_requests() const { return open_; }  // null if there is one host

  // For the first host. As Executor::load, or `load_without_cache`.
  std::unique_ptr<Executor> load(int crew, const ModelSupply& model, bool with_cache);

  // For the others. Loads what the first asks for and runs its plans, until it leaves.
  void follow(int crew, const ModelFiles& files, const std::function<void()>& on_loaded);

 private:
  std::string source_of(const EngineOptions& options) const;
  EngineOptions options_of(const std::string& source) const;

  const EngineOptions options_;
  Network* network_;
  OpenRequests* open_;
  Ranks ranks_;
  std::atomic<int> loads_ = 0;
};

// Engine::start, for files that are open.
std::unique_ptr<Engine> start_engine(const EngineOptions& options, const ModelFiles& files,
                                     const std::shared_ptr<Crews>& crews);

}  // namespace sapwood
