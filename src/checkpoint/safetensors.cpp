// A checkpoint of one or more safetensors files. Tensors are read with pread, not mapped: a back
// end copies each byte once anyway, and a failing disk then gives an error instead of SIGBUS.
#include <algorithm>

#include "base/error.h"
#include "checkpoint/checkpoint.h"
#include "checkpoint/safetensors_folder.h"
#include "checkpoint/safetensors_header.h"

namespace sapwood {
namespace {

namespace fs = std::filesystem;

std::vector<std::string> file_names_in(const fs::path& folder) {
  std::vector<std::string> names;
  std::error_code ignored;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, ignored)) {
    names.push_back(entry.path().filename());
  }
  std::ranges::sort(names);
  return names;
}

class SafetensorsCheckpoint final : public SafetensorsFiles {
 public:
  explicit SafetensorsCheckpoint(const fs::path& folder) {
    const std::vector<std::string> names = file_names_in(folder);
    if (std::ranges::binary_search(names, kShardIndexName)) {
      open_indexed_shards(folder);
    } else if (std::ranges::binary_search(names, kSingleShardName)) {
      open_single_shard(folder);
    } else {
      refuse_missing_weights(folder.string(), names);
    }
  }

  bool has(const std::string& name) const override { return shard_of_.contains(name); }

  RawTensor raw(const std::string& name) const override {
    if (!has(name)) {
      throw StartupError("tensor {} is missing from {}", name, catalog_.string());
    }
    const std::shared_ptr<const Shard>& shard = shard_of_.at(name);
    const StoredTensor& tensor = shard->find(name);
    const auto read = [shard, &tensor](int64_t offset, std::span<std::byte> out) {
      SAPWOOD_CHECK(offset >= 0 && offset + std::ssize(out) <= tensor.bytes);
      shard->file.read(tensor.offset + offset, out);
    };
    return {name, shard->file.path(), tensor.stored_type, tensor.shape, tensor.bytes, read};
  }

  WeightSource weight(const std::string& name, const Shape& shape) const override {
    const RawTensor tensor = raw(name);
    const std::optional<DType> dtype = shard_of_.at(name)->find(name).dtype;
    if (!dtype) {
      throw StartupError(
          "tensor {} in {} is stored as {}; only BF16, F16 and F32 are supported, and what the "
          "quantization_config or --quantization describes",
          name, tensor.file, tensor.type);
    }
    const auto is_scalar = [](const Shape& sizes) { return sizes.empty() || sizes == Shape{1}; };
    if (tensor.shape != shape && !(is_scalar(tensor.shape) && is_scalar(shape))) {
      throw StartupError("tensor {} in {} has shape {}, but the config implies {}", name,
                         tensor.file, format_shape(tensor.shape), format_shape(shape));
    }
    return {name, *dtype, shape, tensor.read};
  }

  std::vector<int64_t> integers(const std::string& name, int64_t count) const override {
    const RawTensor tensor = raw(name);
    const auto read = [&]<class T>(std::vector<T> values) {
      tensor.read(0, std::as_writable_bytes(std::span(values)));
      return std::vector<int64_t>(values.begin(), values.end());
    };
    const bool is_wide = tensor.type == "I64";
    if ((!is_wide && tensor.type != "I32") || tensor.bytes != count * (is_wide ? 8 : 4)) {
      throw StartupError("tensor {} in {} is {} of shape {}, but must be {} integers", name,
                         tensor.file, tensor.type, format_shape(tensor.shape), count);
    }
    return is_wide ? read(std::vector<int64_t>(count)) : read(std::vector<int32_t>(count));
  }

  std::vector<std::shared_ptr<const File>> files() const override { return files_; }

 private:
  struct Shard {
    explicit Shard(const fs::path& path)
        : file(path, File::Mode::kRead), tensors(read_safetensors_header(file)) {}

    const StoredTensor& find(const std::string& name) const {
      if (!tensors.contains(name)) {
        throw StartupError("tensor {} is missing from {}, where the index places it", name,
                           file.path().string());
      }
      return tensors.at(name);
    }

    File file;
    StoredTensors tensors;
  };

  void open_indexed_shards(const fs::path& folder) {
    catalog_ = folder / kShardIndexName;
    for (const auto& [file_name, tensor_names] : read_shard_index(catalog_)) {
      const auto shard = std::make_shared<const Shard>(folder / file_name);
      files_.emplace_back(shard, &shard->file);
      for (const std::string& name : tensor_names) {
        shard_of_.emplace(name, shard);
      }
    }
  }

  void open_single_shard(const fs::path& folder) {
    catalog_ = folder / kSingleShardName;
    const auto shard = std::make_shared<const Shard>(catalog_);
    files_.emplace_back(shard, &shard->file);
    for (const auto& [name, tensor] : shard->tensors) {
      shard_of_.emplace(name, shard);
    }
  }

  fs::path catalog_;  // the file that says which tensors exist
  std::unordered_map<std::string, std::shared_ptr<const Shard>> shard_of_;
  std::vector<std::shared_ptr<const File>> files_;
};

}  // namespace

std::unique_ptr<SafetensorsFiles> open_safetensors(const std::filesystem::path& folder) {
  return std::make_unique<SafetensorsCheckpoint>(folder);
}

}  // namespace sapwood
