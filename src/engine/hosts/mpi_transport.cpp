// Frames as messages of Open MPI, whose library is opened only under mpirun. Its binary interface
// is the same in versions 3 to 5, so no header is needed.
#include <dlfcn.h>
#include <pthread.h>

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <utility>

#include "base/error.h"
#include "engine/hosts/transports.h"

namespace sapwood {
namespace {

using Clock = std::chrono::steady_clock;

constexpr const char* kLibrary = "libmpi.so.40";
constexpr int kThreadMultiple = 3;
constexpr int kAnySource = -1;
constexpr int kTag = 1;

// MPI can only be polled. After a short spin, each pause is a share of the wait so far, which
// bounds both the delay of a message and the cost of an idle server.
constexpr std::chrono::microseconds kSpinTime(100);
constexpr int kWaitsPerPause = 16;
constexpr Clock::duration kLongestPause = std::chrono::milliseconds(2);

struct Envelope {  // MPI_Status
  int source = 0;
  int tag = 0;
  int error = 0;
  int is_cancelled = 0;
  size_t bytes = 0;
};

// It is never closed, since it leaves handlers behind.
class Library {
 public:
  Library() : handle_(dlopen(kLibrary, RTLD_NOW | RTLD_GLOBAL)) {  // its plug-ins need its symbols
    if (handle_ == nullptr) {
      throw StartupError("mpirun has started this process, but Open MPI cannot be loaded: {}",
                         dlerror());
    }
  }

  // Each use is given the type of what it initializes.
  struct Symbol {
    template <class T>
    operator T*() const {
      return reinterpret_cast<T*>(address);
    }
    void* address;
  };

  Symbol operator[](const char* name) const {
    void* address = dlsym(RTLD_DEFAULT, name);
    if (address == nullptr) {
      throw StartupError("{} has no {}", kLibrary, name);
    }
    return {address};
  }

 private:
  void* handle_;
};

struct Mpi {
  Library library;
  void* world = library["ompi_mpi_comm_world"].address;
  void* byte = library["ompi_mpi_byte"].address;
  void* errors_return = library["ompi_mpi_errors_return"].address;

  int (*init_thread)(int*, char***, int, int*) = library["MPI_Init_thread"];
  int (*finalize)() = library["MPI_Finalize"];
  int (*set_errhandler)(void*, void*) = library["MPI_Comm_set_errhandler"];
  int (*size)(void*, int*) = library["MPI_Comm_size"];
  int (*rank)(void*, int*) = library["MPI_Comm_rank"];
  int (*send)(const void*, int, void*, int, int, void*) = library["MPI_Send"];
  int (*probe)(int, int, void*, int*, Envelope*) = library["MPI_Iprobe"];
  int (*receive)(void*, int, void*, int, int, void*, Envelope*) = library["MPI_Recv"];
};

class MpiTransport final : public Transport {
 public:
  MpiTransport() {
    int threading = 0;
    if (mpi_.init_thread(nullptr, nullptr, kThreadMultiple, &threading) != 0 ||
        threading != kThreadMultiple) {
      throw StartupError("Open MPI cannot be started with MPI_THREAD_MULTIPLE");
    }
    mpi_.set_errhandler(mpi_.world, mpi_.errors_return);
    mpi_.size(mpi_.world, &hosts_);
    mpi_.rank(mpi_.world, &index_);
  }

  ~MpiTransport() override {
    poller_ = {};
    mpi_.finalize();
  }

  int hosts() const override { return hosts_; }
  int index() const override { return index_; }

  void listen(Listener listener) override {
    listener_ = std::move(listener);
    poller_ = std::jthread([this](const std::stop_token& stop) {
      pthread_setname_np(pthread_self(), "sapwood-link");
      while (!stop.stop_requested()) {
        poll() ? note_traffic() : pause();
      }
    });
  }

  void send(int host, std::span<const std::byte> frame) override {
    note_traffic();  // an answer may follow
    mpi_.send(frame.data(), static_cast<int>(frame.size()), mpi_.byte, host, kTag, mpi_.world);
  }

 private:
  bool poll() const {
    int has_come = 0;
    Envelope envelope;
    if (mpi_.probe(kAnySource, kTag, mpi_.world, &has_come, &envelope) != 0 || has_come == 0) {
      return false;
    }
    const int host = envelope.source;
    std::vector<std::byte> frame(envelope.bytes);
    if (mpi_.receive(frame.data(), static_cast<int>(frame.size()), mpi_.byte, host, kTag,
                     mpi_.world, &envelope) == 0) {
      listener_.on_frame(host, std::move(frame));
    } else {
      listener_.on_break(host);
    }
    return true;
  }

  void note_traffic() {
    const std::scoped_lock lock(mutex_);
    last_traffic_ = Clock::now();
    stirred_.notify_one();
  }

  void pause() {
    std::unique_lock lock(mutex_);
    if (const Clock::duration waited = Clock::now() - last_traffic_; waited > kSpinTime) {
      stirred_.wait_for(lock, std::min(waited / kWaitsPerPause, kLongestPause));
    }
  }

  const Mpi mpi_;
  int hosts_ = 1;
  int index_ = 0;
  Listener listener_;
  std::mutex mutex_;
  std::condition_variable stirred_;
  Clock::time_point last_traffic_;
  std::jthread poller_;
};

}  // namespace

std::unique_ptr<Transport> meet_by_mpi() {
  return std::make_unique<MpiTransport>();
}

}  // namespace sapwood
