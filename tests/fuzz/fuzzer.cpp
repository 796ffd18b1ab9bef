// libFuzzer's entry points, for the target that --target=NAME chooses. libFuzzer itself passes over
// flags with two dashes.
//
//   --list            prints the names of the targets
//   --prepare=FOLDER  writes the seeds to FOLDER/corpus, and FOLDER/dictionary and FOLDER/flags
#include <algorithm>
#include <csignal>
#include <cstdio>
#include <optional>

#include "base/log.h"
#include "fuzz/mutator.h"

extern "C" size_t LLVMFuzzerMutate(uint8_t* data, size_t bytes, size_t max_bytes);

namespace sapwood::fuzz {
namespace {

const Target* chosen_target = nullptr;
std::optional<Mutator> mutator;

void mutate_bytes(std::string& text, size_t max_bytes) {
  const size_t bytes = std::min(text.size(), max_bytes);
  text.resize(max_bytes);
  text.resize(LLVMFuzzerMutate(reinterpret_cast<uint8_t*>(text.data()), bytes, max_bytes));
}

void prepare(const std::filesystem::path& folder) {
  create_directories(folder / "corpus");
  size_t max_bytes = chosen_target->max_input_bytes;
  for (int index = 0; const std::string& seed : chosen_target->seeds()) {
    write_file(folder / "corpus" / format("seed-{}", index++), seed);
    max_bytes = std::max(max_bytes, seed.size());
  }
  std::string dictionary;
  for (const std::string& word : mutator->dictionary()) {
    dictionary += '"';
    for (const unsigned char byte : word) {
      dictionary += format("\\x{:02x}", byte);
    }
    dictionary += "\"\n";
  }
  write_file(folder / "dictionary", dictionary);
  write_file(folder / "flags", format("-max_len={}\n", max_bytes));
}

void start(std::span<char*> arguments) {
  const auto flag = [&](std::string_view name) -> std::optional<std::string_view> {
    const auto found = std::ranges::find_if(
        arguments, [&](std::string_view argument) { return argument.starts_with(name); });
    return found == arguments.end() ? std::nullopt : std::optional(*found + name.size());
  };
  Texts names;
  for (const Target* target : all_targets()) {
    names.emplace_back(target->name);
    chosen_target = flag("--target=") == target->name ? target : chosen_target;
  }
  if (flag("--list")) {
    std::puts(join(names, "\n").c_str());
    std::exit(0);
  }
  if (chosen_target == nullptr) {
    log_error("--target must be one of {}", join(names, ", "));
    std::exit(2);
  }
  set_log_level(LogLevel::kError);
  mutator.emplace(*chosen_target, mutate_bytes);
  if (const auto folder = flag("--prepare=")) {
    prepare(*folder);
    std::exit(0);
  }
  // libFuzzer counts time by the clock. With this, `ulimit -t` ends a run in good order too.
  std::signal(SIGXCPU, [](int /*signal*/) { std::raise(SIGUSR1); });
}

}  // namespace
}  // namespace sapwood::fuzz

extern "C" int LLVMFuzzerInitialize(const int* count, char*** arguments) {
  sapwood::fuzz::start({*arguments, static_cast<size_t>(*count)});
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t bytes) {
  sapwood::fuzz::chosen_target->run({reinterpret_cast<const char*>(data), bytes});
  return 0;
}

extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t bytes, size_t max_bytes,
                                          unsigned seed) {
  char* text = reinterpret_cast<char*>(data);
  return sapwood::fuzz::mutator->mutate({text, bytes}, max_bytes, seed).copy(text, max_bytes);
}
