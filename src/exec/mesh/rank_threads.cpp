#include "exec/mesh/rank_threads.h"

#include <pthread.h>

#include <future>
#include <system_error>

#include "base/error.h"

namespace sapwood {

// No thread goes to the barrier unless all have started.
RankThreads::RankThreads(int ranks) : barrier_(ranks), failures_(ranks) {
  std::promise<bool> all_started;
  const std::shared_future<bool> may_serve = all_started.get_future();
  try {
    for (int rank = 1; rank < ranks; ++rank) {
      threads_.emplace_back([this, rank, may_serve] {
        if (may_serve.get()) {
          serve(rank);
        }
      });
    }
  } catch (const std::system_error& error) {
    all_started.set_value(false);
    throw StartupError("cannot start {} ranks: {}", ranks, error.what());
  }
  all_started.set_value(true);
}

RankThreads::~RankThreads() {
  task_ = nullptr;
  barrier_.meet();
}

void RankThreads::run(const std::function<void(int rank)>& task) {
  task_ = &task;
  barrier_.meet();
  perform(0);
  for (const std::exception_ptr& failure : failures_) {
    if (failure) {
      std::rethrow_exception(failure);
    }
  }
}

void RankThreads::serve(int rank) {
  pthread_setname_np(pthread_self(), "sapwood-rank");
  for (barrier_.meet(); task_ != nullptr; barrier_.meet()) {
    perform(rank);
  }
}

void RankThreads::perform(int rank) {
  failures_[rank] = nullptr;
  try {
    (*task_)(rank);
  } catch (...) {
    failures_[rank] = std::current_exception();
  }
  barrier_.meet();
}

}  // namespace sapwood
