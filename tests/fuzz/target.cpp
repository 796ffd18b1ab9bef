#include "fuzz/target.h"

#include <iterator>
#include <sstream>

#include "support/startup.h"

namespace sapwood::fuzz {

std::span<const Target* const> all_targets() {
  static constexpr const Target* kAll[] = {
      &kJson,    &kHttp,       &kMultipart,   &kBatchFiles, &kRequests,    &kTemplates,
      &kReplies, &kTokenizers, &kSafetensors, &kGguf,       &kStoredPages, &kPeerMessages};
  return kAll;
}

const std::filesystem::path& scratch_folder() {
  static const TemporaryFolder kFolder;
  return kFolder.path();
}

std::filesystem::path write_file(const std::filesystem::path& path, std::string_view bytes) {
  remove(path);  // ext4 flushes a file that is truncated and rewritten
  SAPWOOD_CHECK((std::ofstream(path, std::ios::binary) << bytes).good());
  return path;
}

Texts split_words(std::string_view list) {
  std::istringstream stream{std::string(list)};
  return {std::istream_iterator<std::string>(stream), {}};
}

size_t take_choice(std::string_view& input, size_t count) {
  if (input.empty()) {
    return 0;
  }
  const auto byte = static_cast<unsigned char>(input.front());
  input.remove_prefix(1);
  return byte % count;
}

}  // namespace sapwood::fuzz
