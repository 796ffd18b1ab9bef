#include "server/batch/storage.h"

#include <cerrno>
#include <chrono>
#include <cstdlib>
#include <ctime>
#include <filesystem>
#include <iterator>
#include <utility>

#include "base/text_file.h"
#include "server/random_id.h"

namespace sapwood {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kFormatName = "sapwood-storage";
constexpr int kFormatVersion = 1;
constexpr std::string_view kFilePrefix = "file-";
constexpr std::string_view kBatchPrefix = "batch_";

// What cannot be removed now is tried again at the next start.
void discard(const fs::path& path) {
  std::error_code ignored;
  fs::remove(path, ignored);
}

void link_or_copy(const std::string& from, const std::string& to) {
  std::error_code error;
  fs::create_hard_link(from, to, error);
  if (error && !fs::copy_file(from, to, error)) {
    throw DiskError("write", to, error.value());
  }
  DiskFile(to, DiskFile::Mode::kRead).sync();
}

template <class Records, class Record = typename Records::mapped_type>
Result<Record> look_up(const Records& records, std::string_view kind, std::string_view id) {
  const auto found = records.find(id);
  if (found == records.end()) {
    return Error{.message = sapwood::format("there is no {} '{}'", kind, id),
                 .kind = ErrorKind::kNotFound};
  }
  return found->second;
}

template <class Records, class Record = typename Records::mapped_type>
RecordPage<Record> list(const Records& records, const Paging& paging, const auto& is_wanted) {
  RecordPage<Record> page;
  const auto take = [&](auto entry, const auto& end) {
    for (; entry != end && !page.has_more; ++entry) {
      if (is_wanted(entry->second)) {
        page.has_more = page.records.size() == paging.limit;
        if (!page.has_more) {
          page.records.push_back(entry->second);
        }
      }
    }
  };
  if (paging.is_oldest_first) {
    take(records.upper_bound(paging.after), records.end());
  } else {
    const auto newer = paging.after.empty() ? records.end() : records.lower_bound(paging.after);
    take(std::reverse_iterator(newer), records.rend());
  }
  return page;
}

}  // namespace

Storage::Storage(std::string root) : is_temporary_(root.empty()), root_(std::move(root)) {
  if (is_temporary_) {
    return;
  }
  try {
    open();
  } catch (const std::runtime_error& error) {
    throw StartupError("cannot use --file-storage-path {}: {}", root_, error.what());
  }
}

Storage::~Storage() {
  if (is_temporary_ && !root_.empty()) {
    std::error_code ignored;
    fs::remove_all(root_, ignored);
  }
}

void Storage::open() {
  fs::create_directories(root_);
  if (!lock_.emplace(root_, DiskFile::Mode::kRead).try_lock()) {
    throw StartupError("another server is using it");
  }
  check_format();
  files_ = load<FileRecord>("files", kFilePrefix);
  batches_ = load<BatchRecord>("batches", kBatchPrefix);
  for (const auto& [id, batch] : batches_) {
    if (batch.is_final()) {
      remove_work_files(id);
    }
  }
}

void Storage::check_format() const {
  const fs::path root = root_;
  const fs::path marker = root / "format.json";
  if (!fs::exists(marker)) {
    if (fs::exists(root / "files") || fs::exists(root / "batches")) {
      throw StartupError("it has no format.json, so its contents are not Sapwood's");
    }
    write_atomically(marker,
                     Json::object({{"format", kFormatName}, {"version", kFormatVersion}}).dump());
  }
  const Json found = read_json_file(marker);
  if (found["format"] != kFormatName || found["version"] != kFormatVersion) {
    throw StartupError("its format is {}, version {}, and this program reads {}, version {}",
                       found["format"].dump(), found["version"].dump(), kFormatName,
                       kFormatVersion);
  }
}

template <class Record>
Storage::Records<Record> Storage::load(std::string_view folder, std::string_view id_prefix) const {
  const fs::path directory = fs::path(root_) / folder;
  fs::create_directory(directory);
  Records<Record> records;
  for (const fs::path& entry : std::vector<fs::path>(fs::directory_iterator(directory), {})) {
    const std::string id = entry.stem();
    if (!id.starts_with(id_prefix)) {
      continue;
    }
    if (entry.extension() == ".json") {
      Result<Record> record = Record::from_json(read_json_file(entry));
      if (!record || record->id != id) {
        throw StartupError("{} is damaged: {}", entry.string(),
                           record ? "it has another id" : record.error().message);
      }
      records.emplace(id, *std::move(record));
    } else if (!fs::exists(path(folder, id, ".json"))) {
      discard(entry);
    }
  }
  return records;
}

FileRecord Storage::add_file(std::string filename, std::string purpose, std::string_view bytes) {
  FileRecord file{new_id(kFilePrefix), std::move(filename), std::move(purpose), std::ssize(bytes),
                  std::time(nullptr)};
  Provisional data(data_path(file));
  write_atomically(data_path(file), bytes);
  put_file(file);
  data.keep();
  return file;
}

std::string Storage::add_result(const BatchRecord& batch, std::string_view kind,
                                const std::function<int64_t(const std::string&)>& write) {
  FileRecord file{
      .id = sapwood::format("{}{}-{}", kFilePrefix, batch.id.substr(kBatchPrefix.size()), kind),
      .filename = sapwood::format("{}_{}.jsonl", batch.id, kind),
      .purpose = "batch_output",
      .created_unix_seconds = std::time(nullptr)};
  std::ignore = remove_file(file.id);
  Provisional data(data_path(file));
  file.bytes = write(data_path(file));
  put_file(file);
  data.keep();
  return file.id;
}

void Storage::put_file(const FileRecord& file) {
  write_atomically(path("files", file.id, ".json"), file.to_json().dump());
  const std::lock_guard lock(mutex_);
  files_[file.id] = file;
}

Result<FileRecord> Storage::file(std::string_view id) const {
  const std::lock_guard lock(mutex_);
  return look_up(files_, "file", id);
}

RecordPage<FileRecord> Storage::files(const Paging& paging, std::string_view purpose) const {
  const std::lock_guard lock(mutex_);
  return list(files_, paging, [purpose](const FileRecord& file) {
    return purpose.empty() || file.purpose == purpose;
  });
}

Status Storage::remove_file(std::string_view id) {
  const std::lock_guard lock(mutex_);
  const Result<FileRecord> file = look_up(files_, "file", id);
  if (!file) {
    return file.error();
  }
  const std::string record = path("files", file->id, ".json");
  if (std::error_code error; !fs::remove(record, error) && error) {
    throw DiskError("remove", record, error.value());
  }
  files_.erase(file->id);
  discard(data_path(*file));
  return Ok{};
}

Result<BatchRecord> Storage::add_batch(BatchRecord batch) {
  batch.id = new_id(kBatchPrefix);
  const std::lock_guard lock(mutex_);
  const Result<FileRecord> input = look_up(files_, "file", batch.input_file_id);
  if (!input) {
    return input.error();
  }
  Provisional copy(input_path(batch.id));
  link_or_copy(data_path(*input), input_path(batch.id));
  write_atomically(path("batches", batch.id, ".json"), batch.to_json().dump());
  copy.keep();
  return batches_[batch.id] = batch;
}

Result<BatchRecord> Storage::batch(std::string_view id) const {
  const std::lock_guard lock(mutex_);
  return look_up(batches_, "batch", id);
}

RecordPage<BatchRecord> Storage::batches(const Paging& paging) const {
  const std::lock_guard lock(mutex_);
  return list(batches_, paging, [](const BatchRecord& /*batch*/) { return true; });
}

BatchRecord Storage::update_batch(const std::string& id, const Change& change) {
  return note_batch(id, [&](BatchRecord& kept) {
    BatchRecord changed = kept;
    change(changed);
    if (const Json json = changed.to_json(); json != kept.to_json()) {
      write_atomically(path("batches", id, ".json"), json.dump());
      kept = std::move(changed);
      if (kept.is_final()) {
        remove_work_files(id);
      }
    }
  });
}

BatchRecord Storage::note_batch(const std::string& id, const Change& change) {
  const std::lock_guard lock(mutex_);
  BatchRecord& batch = batches_.at(id);
  change(batch);
  return batch;
}

void Storage::remove_work_files(const std::string& batch_id) const {
  discard(input_path(batch_id));
  discard(journal_path(batch_id));
}

std::string Storage::new_id(std::string_view prefix) {
  const std::lock_guard lock(mutex_);
  if (root_.empty()) {
    std::string pattern = fs::temp_directory_path() / "sapwood-files-XXXXXX";
    if (mkdtemp(pattern.data()) == nullptr) {
      throw DiskError("create", pattern, errno);
    }
    root_ = pattern;
    try {
      open();
    } catch (const std::runtime_error&) {  // the next call starts afresh
      std::error_code ignored;
      fs::remove_all(std::exchange(root_, {}), ignored);
      throw;
    }
  }
  const auto now = std::chrono::system_clock::now().time_since_epoch();
  return random_id(sapwood::format("{}{:014x}", prefix, now / std::chrono::microseconds(1)));
}

std::string Storage::path(std::string_view folder, std::string_view id,
                          std::string_view suffix) const {
  return sapwood::format("{}/{}/{}{}", root_, folder, id, suffix);
}

}  // namespace sapwood
