// The folder that holds files and batches. Version 1 of its format:
//
//   format.json           {"format": "sapwood-storage", "version": 1}
//   files/ID.json         a FileRecord
//   files/ID.data         the file's bytes
//   batches/ID.json       a BatchRecord
//   batches/ID.input      until the batch is final: its input, which may be deleted as a file
//   batches/ID.journal    until the batch is final: its Journal
//
// A record is written atomically, after what it describes, and removed before it. So whatever a
// crash leaves without a record was never promised to anyone, and is removed at the next start.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "server/batch/disk.h"
#include "server/batch/records.h"

namespace sapwood {

// A part of a list. Ids sort by age, so a page can follow a record that has been deleted since.
struct Paging {
  std::string after;  // empty for the first page
  size_t limit = SIZE_MAX;
  bool is_oldest_first = true;
};

template <class Record>
struct RecordPage {
  std::vector<Record> records;
  bool has_more = false;
};

// Safe to use from many threads. Paths are made only from ids that it has issued itself. Methods
// throw a DiskError.
class Storage {
 public:
  // With an empty `root`, a temporary folder is made on first use, and removed at the end. Throws a
  // StartupError if the folder is in use or cannot be read.
  explicit Storage(std::string root);
  ~Storage();

  FileRecord add_file(std::string filename, std::string purpose, std::string_view bytes);
  Result<FileRecord> file(std::string_view id) const;
  RecordPage<FileRecord> files(const Paging& paging, std::string_view purpose) const;  // or any
  Status remove_file(std::string_view id);
  std::string data_path(const FileRecord& file) const { return path("files", file.id, ".data"); }

  // Adds the batch's file of this `kind`, "output" or "error", and returns its id. `write` is given
  // a path and returns a size. Repeating it after a crash replaces the file.
  std::string add_result(const BatchRecord& batch, std::string_view kind,
                         const std::function<int64_t(const std::string&)>& write);

  // Gives the batch its id, and its own hold on the input.
  Result<BatchRecord> add_batch(BatchRecord batch);
  Result<BatchRecord> batch(std::string_view id) const;
  RecordPage<BatchRecord> batches(const Paging& paging) const;
  std::string input_path(const std::string& id) const { return path("batches", id, ".input"); }
  std::string journal_path(const std::string& id) const { return path("batches", id, ".journal"); }

  // Both change a batch that exists, as one step, and return it. A note does not reach the disk.
  using Change = std::function<void(BatchRecord&)>;
  BatchRecord update_batch(const std::string& id, const Change& change);
  BatchRecord note_batch(const std::string& id, const Change& change);

 private:
  template <class Record>
  using Records = std::map<std::string, Record, std::less<>>;

  void open();
  void check_format() const;
  template <class Record>
  Records<Record> load(std::string_view folder, std::string_view id_prefix) const;
  void remove_work_files(const std::string& batch_id) const;
  void put_file(const FileRecord& file);
  std::string new_id(std::string_view prefix);
  std::string path(std::string_view folder, std::string_view id, std::string_view suffix) const;

  const bool is_temporary_;
  std::string root_;  // does not change once there is a record
  std::optional<DiskFile> lock_;
  mutable std::mutex mutex_;
  Records<FileRecord> files_;  // ids begin with their time, so their order is that of creation
  Records<BatchRecord> batches_;
};

}  // namespace sapwood
