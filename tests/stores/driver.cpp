// Makes a store's calls for the Python tests: a line of JSON in, a line out. Pages lie in memory
// that both sides map, and a range is [offset, bytes].
//
//   store_driver BACKEND SETTINGS DESCRIPTOR shared|private
#include <sys/mman.h>
#include <unistd.h>

#include <iostream>
#include <thread>

#include "tiers/store/medium.h"

namespace sapwood::store {
namespace {

struct Driver {
  std::vector<StorePage> pages_of(const Json& request) const {
    std::vector<StorePage> pages;
    for (const Json& item : request["pages"].as_array()) {
      StorePage& page = pages.emplace_back();
      for (size_t index = 0; index < page.key.size(); ++index) {
        page.key[index] = std::stoi(item["key"].as_string().substr(2 * index, 2), nullptr, 16);
      }
      for (const Json& range : item["ranges"].as_array()) {
        page.ranges.push_back(
            memory.subspan(range.as_array()[0].as_integer(), range.as_array()[1].as_integer()));
      }
    }
    return pages;
  }

  Json together(const Json::Array& requests) const {
    Json::Array replies(requests.size());
    std::vector<std::jthread> threads(requests.size());
    for (size_t index = 0; index < requests.size(); ++index) {
      threads[index] = std::jthread([&, index] { replies[index] = answer(requests[index]); });
    }
    threads.clear();
    return replies;
  }

  Json answer(const Json& request) const {
    const std::string& call = request["call"].as_string();
    if (call == "together") {
      return together(request["requests"].as_array());
    }
    if (call == "clear") {
      const Status status = store->clear();
      return status ? Json() : Json(status.error().message);
    }
    const std::vector<StorePage> pages = pages_of(request);
    std::vector<StoreKey> keys(pages.size());
    for (size_t index = 0; index < pages.size(); ++index) {
      keys[index] = pages[index].key;
    }
    if (call == "plant") {  // stores the bytes as they are, with no seal
      std::vector<Outcome> outcomes(pages.size());
      medium->erase(keys);
      medium->write(pages, outcomes);
      return outcomes == std::vector(pages.size(), Outcome::kDone);
    }
    return Json::array_of(call == "exists" ? store->exists(keys)
                          : call == "get"  ? store->get(pages)
                                           : store->set(pages));
  }

  std::span<std::byte> memory;
  Medium* medium;
  std::unique_ptr<Store> store;
};

int run(const std::vector<std::string>& words) {
  const int descriptor = std::stoi(words.at(3));
  const size_t bytes = lseek(descriptor, 0, SEEK_END);
  void* const address = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
  SAPWOOD_CHECK(address != MAP_FAILED);
  const SharedMemory pool{descriptor, {static_cast<std::byte*>(address), bytes}};
  auto medium = open_medium(words[1], *Json::parse(words[2]),
                            words.at(4) == "shared" ? pool : SharedMemory{});
  std::cout << std::unitbuf << (medium ? Json() : Json(medium.error().message)).dump() + '\n';
  if (medium) {
    const Driver driver{pool.bytes, medium->get(), make_checked_store(std::move(*medium))};
    for (std::string line; std::getline(std::cin, line);) {
      std::cout << driver.answer(*Json::parse(line)).dump() + '\n';
    }
  }
  return 0;
}

}  // namespace
}  // namespace sapwood::store

int main(int count, char** words) {
  return sapwood::store::run({words, words + count});
}
