// Files of weights. What a reader accepts must be readable to its last value.
#include <algorithm>

#include "checkpoint/checkpoint.h"
#include "checkpoint/gguf/gguf.h"
#include "checkpoint/gguf/tensors.h"
#include "checkpoint/safetensors_header.h"
#include "fuzz/target.h"
#include "fuzz/targets/tokenizers.h"
#include "text/template/chat_template.h"

namespace sapwood::fuzz {
namespace {

constexpr size_t kDataBytes = 256;

// Bytes that stand for tensors.
std::string noise(size_t bytes) {
  std::string data(bytes, 0);
  for (size_t index = 0; index < bytes; ++index) {
    data[index] = static_cast<char>(random_bits(0, index));
  }
  return data;
}

// An input that begins as JSON is only the header, so that its length need not be guessed.
std::string frame_safetensors(std::string_view input) {
  static const std::string kData = noise(kDataBytes);
  return input.starts_with('{') ? format("{}{}{}", bytes_in(uint64_t{input.size()}), input, kData)
                                : std::string(input);
}

bool run_safetensors(std::string_view input) {
  const File file(write_file(scratch_folder() / "model.safetensors", frame_safetensors(input)),
                  File::Mode::kRead);
  StoredTensors tensors;
  try {
    tensors = read_safetensors_header(file);
  } catch (const StartupError&) {
    return false;
  }
  const std::unique_ptr<SafetensorsFiles> checkpoint = open_safetensors(scratch_folder());
  for (const auto& [name, tensor] : tensors) {
    std::vector<std::byte> bytes(tensor.bytes);
    checkpoint->raw(name).read(0, bytes);
    if (tensor.dtype) {
      const std::vector<float> values = checkpoint->weight(name, tensor.shape).to_floats();
      SAPWOOD_CHECK(std::ssize(values) * element_bytes(*tensor.dtype) == tensor.bytes);
    } else if (tensor.stored_type == "I64" && tensor.bytes % 8 == 0) {
      checkpoint->integers(name, tensor.bytes / 8);
    }
  }
  return true;
}

Texts safetensors_seeds() {
  const std::string header = R"({"__metadata__": {"format": "pt"},
      "a": {"dtype": "BF16", "shape": [2, 4], "data_offsets": [0, 16]},
      "b": {"dtype": "F32", "shape": [], "data_offsets": [16, 20]},
      "c": {"dtype": "F16", "shape": [3, 0, 2], "data_offsets": [20, 20]},
      "d": {"dtype": "I64", "shape": [4], "data_offsets": [24, 56]},
      "e": {"dtype": "F8_E4M3", "shape": [200], "data_offsets": [56, 256]}})";
  return {header, frame_safetensors(header)};
}

std::string gguf_text(std::string_view text) {
  return bytes_in(uint64_t{text.size()}).append(text);
}

// Its type, and then the value.
std::string gguf_value(const Json& value) {
  constexpr size_t kTypeBytes = 4;
  if (value.is_array()) {
    const Json::Array& items = value.as_array();
    std::string bytes = bytes_in(9) + gguf_value(items.front()).substr(0, kTypeBytes) +
                        bytes_in(uint64_t{items.size()});
    for (const Json& item : items) {
      bytes += gguf_value(item).substr(kTypeBytes);
    }
    return bytes;
  }
  return value.is_string()    ? bytes_in(8) + gguf_text(value.as_string())
         : value.is_integer() ? bytes_in(11) + bytes_in(value.as_integer())
         : value.is_number()  ? bytes_in(12) + bytes_in(value.as_number())
                              : bytes_in(7) + bytes_in(value == Json(true));
}

// Whether `gguf_value` can write it.
bool is_writable(const Json& value) {
  return !value.is_array() ||
         (!value.as_array().empty() && std::ranges::all_of(value.as_array(), is_writable));
}

// The file that a description in JSON stands for. Each of its "tensors" is the type, the offset and
// the dimensions, and its other members are the metadata.
std::string write_gguf(const Json& description) {
  std::string metadata;
  std::string tensors;
  uint64_t counts[2] = {};
  for (const auto& [key, value] : description.as_object()) {
    if (key != "tensors" && is_writable(value)) {
      metadata += gguf_text(key) + gguf_value(value);
      ++counts[1];
    }
  }
  const Json& listed = description["tensors"];
  for (const auto& [name, entry] : listed.is_object() ? listed.as_object() : Json::Object()) {
    if (entry.is_array() && entry.as_array().size() >= 2 &&
        std::ranges::all_of(entry.as_array(), &Json::is_integer)) {
      const Json::Array& numbers = entry.as_array();
      tensors += gguf_text(name) + bytes_in(static_cast<uint32_t>(numbers.size() - 2));
      for (const Json& size : std::span(numbers).subspan(2)) {
        tensors += bytes_in(size.as_integer());
      }
      tensors += bytes_in(static_cast<uint32_t>(numbers[0].as_integer()));
      tensors += bytes_in(numbers[1].as_integer());
      ++counts[0];
    }
  }
  static const std::string kData = noise(2 * kDataBytes);
  return "GGUF" + bytes_in(3) + bytes_in(counts) + metadata + tensors + kData;
}

bool is_accepted(const auto& read) {
  try {
    read();
    return true;
  } catch (const StartupError&) {
    return false;
  }
}

// The input is a file, or a description of one. Each reader gets it, whatever the others say.
bool run_gguf(std::string_view input) {
  const Result<Json> description = Json::parse(input);
  const std::filesystem::path path =
      write_file(scratch_folder() / "model.gguf",
                 description && description->is_object() ? write_gguf(*description) : input);
  std::shared_ptr<const gguf::Container> container;
  if (!is_accepted([&] { container = std::make_shared<const gguf::Container>(path); })) {
    return false;
  }
  bool is_whole = true;
  for (const auto& tensor : container->tensors) {
    WeightSource source;
    const bool is_readable =
        is_accepted([&] { source = gguf::read_tensor(container, tensor.first); });
    SAPWOOD_CHECK(!is_readable || std::ssize(source.to_floats()) == source.elements());
    is_whole &= is_readable;
  }
  is_whole &= is_accepted([&] {
    gguf::open_weights(path)->weight("model.layers.0.self_attn.q_proj.weight", {8, 4}).to_floats();
  });
  is_whole &= is_accepted([&] {
    const gguf::TokenizerFiles files = gguf::read_tokenizer(path);
    ChatTemplate::from_settings(files.settings, {});
    try_tokenizer(files.tokenizer, files.settings, "ab a<|end|>é\n");
  });
  return is_whole;
}

constexpr std::string_view kGgufKeys = R"({
  "block_count": 2, "nextn_predict_layers": 1, "context_length": 64, "embedding_length": 8,
  "attention.head_count": 2, "attention.key_length": 4, "attention.value_length": 4,
  "attention.sliding_window": 8, "rope.dimension_count": 2, "rope.scaling.type": "yarn",
  "rope.scaling.yarn_log_multiplier": 0.1, "expert_count": 2, "expert_feed_forward_length": 4,
  "expert_weights_norm": true})";

constexpr std::string_view kGgufModel = R"({
  "general.alignment": 32, "split.count": 1, "tokenizer.chat_template": "{{ bos_token }}",
  "tokenizer.ggml.tokens": ["<unk>", "<|end|>", "a", "b", "ab", "▁", "<0x0A>"],
  "tokenizer.ggml.token_type": [2, 3, 1, 1, 1, 1, 6], "tokenizer.ggml.merges": ["a b"],
  "tokenizer.ggml.scores": [0.5, 0.5, -1.5, -2.5, -0.5, 0.5, 0.5], "tokenizer.ggml.pre": "qwen2",
  "tokenizer.ggml.eos_token_id": 1, "tokenizer.ggml.bos_token_id": 1,
  "tokenizer.ggml.unknown_token_id": 0, "tokenizer.ggml.add_eos_token": true,
  "tensors": {"blk.0.attn_q.weight": [1, 0, 4, 8], "rope_freqs.weight": [0, 64, 2]}})";

// Each type of tensor, with the architectures and the two kinds of tokenizer in turn.
Texts gguf_seeds() {
  const Texts architectures = split_words("llama deepseek2 gemma2 gpt-oss phi3 qwen3moe glm4moe");
  const Json keys = *Json::parse(kGgufKeys);
  Texts seeds;
  for (uint32_t type = 0, index = 0; type < 64; ++type) {
    if (gguf::format_name(type).empty()) {
      continue;
    }
    const std::string& architecture = architectures[index++ % architectures.size()];
    Json model = *Json::parse(kGgufModel);
    Json tensors = model["tensors"];
    tensors.set("token_embd.weight", Json::array({type, 96, 256, 1}));
    if (index % 3 != 0) {
      tensors.erase("rope_freqs.weight");
    }
    model.set("tensors", tensors);
    model.set("general.architecture", architecture);
    model.set("tokenizer.ggml.model", index % 2 == 0 ? "llama" : "gpt2");
    for (const auto& [key, value] : keys.as_object()) {
      model.set(format("{}.{}", architecture, key), value);
    }
    seeds.push_back(model.dump());
    if (index % 2 == 0) {
      seeds.push_back(write_gguf(model));
    }
  }
  return seeds;
}

}  // namespace

const Target kSafetensors{"safetensors", run_safetensors, safetensors_seeds, nullptr, 1024};
const Target kGguf{"gguf", run_gguf, gguf_seeds};

}  // namespace sapwood::fuzz
