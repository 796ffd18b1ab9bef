// The answers that a batch has so far: rows of its output, appended as they come. A request counts
// as answered exactly if its row is here, whole, so a crash can neither lose one nor repeat it.
#pragma once

#include <chrono>
#include <string>
#include <string_view>
#include <vector>

#include "server/batch/disk.h"
#include "server/batch/records.h"

namespace sapwood {

class Journal {
 public:
  enum class Rows : uint8_t { kAll, kCompleted, kFailed };

  // Takes up what the file holds, and cuts it off at the first row that is torn or is not of this
  // batch. Throws a DiskError, as the methods do, also if another process has the file.
  Journal(const std::string& path, const std::string& batch_id, int requests);

  bool has(int index) const { return places_[index].bytes > 0; }
  const BatchCounts& counts() const { return counts_; }

  // `body` is the JSON of the reply, or of the error.
  void add(int index, std::string_view custom_id, int status, const Json& body);

  // Writes these rows in the order of the input, and returns their size in bytes.
  int64_t write_rows(Rows rows, const std::string& path) const;

 private:
  struct Place {
    int64_t offset = 0;
    int64_t bytes = 0;
    bool has_failed = false;
  };

  // Returns false unless the row answers a request of this batch that has no answer yet.
  bool take(const Json& row, int64_t end);

  DiskFile file_;
  const std::string id_prefix_;  // a row's id is this and its request's index
  std::vector<Place> places_;    // for each request
  int64_t end_ = 0;
  BatchCounts counts_;
  std::chrono::steady_clock::time_point synced_at_ = std::chrono::steady_clock::now();
};

}  // namespace sapwood
