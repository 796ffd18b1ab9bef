// The speed of a page store, beside that of one plain file which holds the same bytes.
//
//   bench_stores FOLDER [BACKEND SETTINGS]
//
// The plain file goes into FOLDER, and so does the default store, `file`. THE STORE IS CLEARED.
// Cold reads come after this program's files have been dropped from the page cache.
#include <fcntl.h>
#include <sys/mman.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstring>
#include <filesystem>
#include <functional>

#include "base/arithmetic.h"
#include "tiers/store/descriptor.h"
#include "tiers/store/store.h"

namespace sapwood {
namespace {

constexpr int64_t kPoolBytes = 256 << 20;
constexpr int64_t kMaxPages = 4096;
constexpr size_t kBatchPages = 128;
constexpr int kRepeats = 3;

struct Times {
  double write = 1e9;
  double warm = 1e9;
  double cold = 1e9;
};

void keep_best(double& best, const std::function<void()>& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
  best = std::min(best, taken.count());
}

void drop_from_cache(const std::string& folder) {
  SAPWOOD_CHECK(syncfs(store::Descriptor(open(folder.c_str(), O_RDONLY)).number()) == 0);
  for (const auto& entry : std::filesystem::recursive_directory_iterator(folder)) {
    const store::Descriptor file(open(entry.path().c_str(), O_RDONLY));
    posix_fadvise(file.number(), 0, 0, POSIX_FADV_DONTNEED);
  }
}

void time_plain_file(const std::string& folder, std::span<std::byte> bytes, Times& times) {
  const std::string path = folder + "/plain";
  const store::Descriptor file(open(path.c_str(), O_RDWR | O_CREAT | O_EXCL, 0600));
  const auto read = [&] { SAPWOOD_CHECK(store::read_file(file.number(), {&bytes, 1})); };
  keep_best(times.write, [&] { SAPWOOD_CHECK(store::write_file(file.number(), {&bytes, 1})); });
  keep_best(times.warm, read);
  drop_from_cache(folder);
  keep_best(times.cold, read);
  unlink(path.c_str());
}

void time_store(Store& store, const std::string& folder, std::span<const StorePage> pages,
                Times& times) {
  const auto in_batches = [&store, pages](auto call) {
    return [&store, pages, call] {
      for (size_t first = 0; first < pages.size(); first += kBatchPages) {
        const auto batch = pages.subspan(first, std::min(kBatchPages, pages.size() - first));
        SAPWOOD_CHECK((store.*call)(batch) == std::vector(batch.size(), true));
      }
    };
  };
  keep_best(times.write, in_batches(&Store::set));
  keep_best(times.warm, in_batches(&Store::get));
  drop_from_cache(folder);
  keep_best(times.cold, in_batches(&Store::get));
  SAPWOOD_CHECK(store.clear());
}

void measure(Store& store, const std::string& folder, std::span<std::byte> pool,
             int64_t page_bytes) {
  std::vector<StorePage> pages(std::min(kMaxPages, kPoolBytes / page_bytes));
  for (size_t index = 0; index < pages.size(); ++index) {
    const uint64_t bits = random_bits(page_bytes, index);
    std::memcpy(pages[index].key.data(), &bits, sizeof bits);
    pages[index].ranges = {pool.subspan(index * page_bytes, page_bytes)};
  }
  const std::span<std::byte> bytes = pool.first(pages.size() * page_bytes);
  Times plain;
  Times stored;
  for (int repeat = 0; repeat < kRepeats; ++repeat) {
    time_plain_file(folder, bytes, plain);
    time_store(store, folder, pages, stored);
  }
  std::string line = sapwood::format("{:>10} x {:<5}", format_bytes(page_bytes), pages.size());
  for (const auto time : {&Times::write, &Times::warm, &Times::cold}) {
    line += sapwood::format("{:>10.2f} GB/s{:>5.0f}%", 1e-9 * bytes.size() / stored.*time,
                            100 * plain.*time / stored.*time);
  }
  std::puts(line.c_str());
}

int run(const std::vector<std::string>& words) {
  const Result<Json> settings = words.size() == 4 ? Json::parse(words[3]) : Json();
  if ((words.size() != 2 && words.size() != 4) || !settings) {
    std::fputs("usage: bench_stores FOLDER [BACKEND SETTINGS]\n", stderr);
    return 2;
  }
  const std::string& folder = words[1];
  std::filesystem::create_directories(folder);
  const store::Descriptor file(memfd_create("pool", 0));
  SAPWOOD_CHECK(ftruncate(file.number(), kPoolBytes) == 0);
  void* const memory =
      mmap(nullptr, kPoolBytes, PROT_READ | PROT_WRITE, MAP_SHARED, file.number(), 0);
  SAPWOOD_CHECK(memory != MAP_FAILED);
  std::memset(memory, 0x5a, kPoolBytes);
  const SharedMemory pool{file.number(), {static_cast<std::byte*>(memory), kPoolBytes}};
  const auto store = words.size() == 4
                         ? open_store(words[2], *settings, pool)
                         : open_store("file", Json::object({{"file_storage_path", folder}}));
  if (!store) {
    std::fprintf(stderr, "%s\n", store.error().message.c_str());
    return 1;
  }
  SAPWOOD_CHECK((*store)->clear());
  std::printf("%-18s%21s%21s%21s\n", "pages", "write", "warm read", "cold read");
  for (const int64_t page_bytes : {12 << 10, 128 << 10, 2 << 20}) {
    measure(**store, folder, pool.bytes, page_bytes);
  }
  return 0;
}

}  // namespace
}  // namespace sapwood

int main(int count, char** words) {
  return sapwood::run({words, words + count});
}
