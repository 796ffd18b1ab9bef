// A thread for each rank of a replica. The caller's is that of the first.
#pragma once

#include <exception>
#include <functional>
#include <thread>
#include <vector>

#include "exec/mesh/barrier.h"

namespace sapwood {

class RankThreads {
 public:
  explicit RankThreads(int ranks);  // throws a StartupError
  ~RankThreads();

  // Calls `task(rank)` on all of them at once. When all are done, throws what the lowest rank
  // threw. A task that meets other ranks must not throw.
  void run(const std::function<void(int rank)>& task);

 private:
  void serve(int rank);
  void perform(int rank);

  Barrier barrier_;
  const std::function<void(int)>* task_ = nullptr;  // null ends the threads
  std::vector<std::exception_ptr> failures_;        // by rank
  std::vector<std::jthread> threads_;
};

}  // namespace sapwood
