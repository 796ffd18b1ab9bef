// Reads a text file a line at a time, however it was saved, in memory that one line bounds.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "server/batch/disk.h"

namespace sapwood {

// Takes UTF-8 or UTF-16, with or without a byte-order mark, and lines that end in LF, CRLF or CR.
class LineReader {
 public:
  struct Line {
    std::string text;    // UTF-8, without its ending
    int64_t number = 0;  // from 1
    int64_t end = 0;     // the offset in the file after its ending
    bool has_ending = false;
    bool is_too_long = false;  // then `text` is only its start
  };

  LineReader(std::string path, size_t max_line_bytes);

  std::optional<Line> next();

 private:
  // The code unit at `cursor_`, or nothing at the end of the file.
  std::optional<char16_t> peek();
  char16_t unit_at(size_t place) const;

  DiskFile file_;
  const size_t max_line_bytes_;
  std::string_view mark_;  // of UTF-16; empty for UTF-8
  size_t unit_bytes_ = 1;
  std::string block_;
  int64_t block_offset_ = 0;
  size_t cursor_ = 0;  // in `block_`
  int64_t lines_ = 0;
};

}  // namespace sapwood
