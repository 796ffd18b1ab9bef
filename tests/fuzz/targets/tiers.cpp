// Cached pages that come from outside the process: from a folder, or from a peer.
#include <sys/socket.h>

#include <algorithm>

#include "fuzz/target.h"
#include "tiers/peer/messages.h"
#include "tiers/store/page_format.h"

namespace sapwood::fuzz {
namespace {

constexpr std::string_view kContent = "the keys of a page, and then its values";

// A page in two ranges, each in an allocation of its own, so that an overrun of either shows.
struct Page {
  explicit Page(std::string_view content) {
    const auto bytes = std::as_bytes(std::span(content));
    first.assign(bytes.begin(), bytes.begin() + 7);
    second.assign(bytes.begin() + 7, bytes.end());
  }
  Page() : Page(std::string(kContent.size(), '?')) {}

  StorePage view() { return {{1, 2, 3}, {first, second}}; }
  bool operator==(const Page&) const = default;

  std::vector<std::byte> first;
  std::vector<std::byte> second;
};

std::string sealed(std::string_view content) {
  return std::string(content) + bytes_in(store::seal_of(Page(content).view()));
}

// Only bytes with their own seal are a hit. The fuzzer does learn to forge one.
bool is_sealed(std::string_view bytes) {
  return bytes.size() > kContent.size() && bytes == sealed(bytes.substr(0, kContent.size()));
}

std::filesystem::path find_file(const std::filesystem::path& folder, std::string_view part) {
  for (const auto& entry : std::filesystem::recursive_directory_iterator(folder)) {
    if (entry.is_regular_file() && entry.path().filename().string().find(part) != part.npos) {
      return entry.path();
    }
  }
  SAPWOOD_UNREACHABLE();
}

struct Folder {
  Folder() { SAPWOOD_CHECK(store->set(std::array{Page(kContent).view()}).front()); }

  std::filesystem::path path = scratch_folder() / "pages";
  std::unique_ptr<Store> store = *open_store(
      "file", Json::object({{"file_storage_path", path.string()}, {"min_free_space", 0}}));
};

// The folder's record of its usage, and then a page's file. Damage to the page is a miss, and no
// damage keeps the page from being stored again.
bool run_stored_page(std::string_view input) {
  constexpr size_t kUsageBytes = 16;
  static const Folder kFolder;
  static const auto kUsagePath = find_file(kFolder.path, "usage");
  static const auto kPagePath =
      find_file(kFolder.path, store::name_of(Page().view().key).substr(8));
  const std::string_view stored = input.substr(std::min(kUsageBytes, input.size()));
  write_file(kUsagePath, input.substr(0, kUsageBytes));
  write_file(kPagePath, stored);

  Page page;
  const bool is_hit = kFolder.store->get(std::array{page.view()}).front();
  SAPWOOD_CHECK(is_hit == is_sealed(stored));
  if (!is_hit) {
    SAPWOOD_CHECK(kFolder.store->set(std::array{Page(kContent).view()}).front());
    SAPWOOD_CHECK(kFolder.store->get(std::array{page.view()}).front());
  }
  SAPWOOD_CHECK(page == Page(is_hit ? stored.substr(0, kContent.size()) : kContent));
  return is_hit;
}

Texts stored_page_seeds() {
  Texts seeds;
  for (const int64_t used_bytes : {int64_t{4096}, int64_t{64} << 30, INT64_MAX}) {
    seeds.push_back(bytes_in(used_bytes) + bytes_in(~used_bytes) + sealed(kContent));
  }
  return seeds;
}

// A location that is taken covers exactly one page, since that much is read into the pool.
bool try_location(const peer::Channel& channel) {
  peer::Location location;
  if (receive_location(channel, kContent.size(), location) != peer::Arrival::kSound) {
    return false;
  }
  size_t bytes = 0;
  for (const nixl::Extent& extent : location.extents) {
    SAPWOOD_CHECK(extent.bytes > 0 && extent.bytes <= kContent.size());
    bytes += extent.bytes;
  }
  SAPWOOD_CHECK(bytes == kContent.size());
  return true;
}

bool try_pages(const peer::Channel& channel, std::string_view input) {
  bool has_sound_page = false;
  for (Page page;;) {
    const peer::Arrival arrival = receive_page(channel, page.view());
    if (arrival == peer::Arrival::kBroken) {
      return has_sound_page;
    }
    const std::string_view sent =
        input.substr(1, input.front() == 0 ? 0 : kContent.size() + sizeof(store::Seal));
    SAPWOOD_CHECK((arrival == peer::Arrival::kSound) == is_sealed(sent));
    has_sound_page |= arrival == peer::Arrival::kSound;
    input.remove_prefix(1 + sent.size());
  }
}

enum class Stage : char { kGreetingByDecode, kGreetingByPrefill, kOrder, kLocation, kPages };

// The first byte is the stage, and the rest is all that the peer sends.
bool run_peer_messages(std::string_view input) {
  const auto stage = static_cast<Stage>(take_choice(input, 5));
  int ends[2] = {};
  SAPWOOD_CHECK(socketpair(AF_UNIX, SOCK_STREAM, 0, ends) == 0);
  const store::Descriptor peer_end(ends[0]);
  peer::Channel channel{store::Descriptor(ends[1])};
  SAPWOOD_CHECK(write(ends[0], input.data(), input.size()) == std::ssize(input));
  shutdown(ends[0], SHUT_WR);

  if (stage == Stage::kGreetingByDecode || stage == Stage::kGreetingByPrefill) {
    // Bytes that were fixed beforehand cannot answer a fresh nonce. At best they are well formed.
    const Status status = stage == Stage::kGreetingByDecode ? channel.greet_as_prefill("key", {})
                                                            : channel.greet_as_decode("key", {});
    return status.error().message.find("different API keys") != std::string::npos;
  }
  if (stage == Stage::kOrder) {
    const std::optional<peer::Order> order = receive_order(channel);
    SAPWOOD_CHECK(!order || std::ssize(order->wanted) == order->claim.page_count);
    return order.has_value();
  }
  return stage == Stage::kLocation ? try_location(channel) : try_pages(channel, input);
}

Texts peer_message_seeds() {
  const std::string greeting = "SAPWPEER" + bytes_in(1) + std::string(3 * sizeof(Digest), 'n');
  const std::string page = "\1" + sealed(kContent);
  return {bytes_in(Stage::kGreetingByDecode) + greeting,
          bytes_in(Stage::kGreetingByPrefill) + greeting,
          bytes_in(Stage::kOrder) + bytes_in(peer::Claim{7, 1, 2}) +
              bytes_in(peer::Wanted{{1}, 0}) + bytes_in(peer::Wanted{{2}, 1}),
          bytes_in(Stage::kLocation) + '\1' + bytes_in(std::array{4, 2}) + "meta" +
              bytes_in(std::array<size_t, 4>{4096, 7, 8192, kContent.size() - 7}) +
              bytes_in(store::Seal{}),
          bytes_in(Stage::kPages) + page + '\0' + page};
}

Texts words() {
  return {"SAPWPAGE",          "SAPWPEER",          bytes_in(-1),
          bytes_in(INT32_MAX), bytes_in(INT64_MAX), bytes_in(1 << 22)};
}

}  // namespace

const Target kStoredPages{"stored_pages", run_stored_page, stored_page_seeds, words, 512};
const Target kPeerMessages{"peer_messages", run_peer_messages, peer_message_seeds, words, 512};

}  // namespace sapwood::fuzz
