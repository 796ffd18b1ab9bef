#include "server/batch/line_reader.h"

#include "base/text_file.h"

namespace sapwood {
namespace {

constexpr size_t kBlockBytes = 64 << 10;  // even, so that no code unit is split
constexpr std::string_view kLittleEndian = "\xff\xfe";
constexpr std::string_view kBigEndian = "\xfe\xff";

bool is_ending(char16_t unit) {
  return unit == '\n' || unit == '\r';
}

// With no mark, UTF-16 shows in the zero byte of its first character, which in JSON is ASCII.
std::string_view find_utf16_mark(std::string_view start) {
  if (start.size() < 2) {
    return {};
  }
  if (start.starts_with(kLittleEndian) || (start[0] != 0 && start[1] == 0)) {
    return kLittleEndian;
  }
  return start.starts_with(kBigEndian) || (start[0] == 0 && start[1] != 0) ? kBigEndian : "";
}

}  // namespace

LineReader::LineReader(std::string path, size_t max_line_bytes)
    : file_(std::move(path), DiskFile::Mode::kRead), max_line_bytes_(max_line_bytes) {
  file_.read(0, kBlockBytes, block_);
  mark_ = find_utf16_mark(block_);
  unit_bytes_ = mark_.empty() ? 1 : 2;
  cursor_ = block_.starts_with(mark_) ? mark_.size() : 0;
}

std::optional<LineReader::Line> LineReader::next() {
  std::optional<char16_t> unit = peek();
  if (!unit) {
    return std::nullopt;
  }
  Line line{.number = ++lines_};
  std::string bytes(mark_);
  for (; unit && !is_ending(*unit); unit = peek()) {
    const size_t start = cursor_;
    while (cursor_ + unit_bytes_ <= block_.size() && !is_ending(unit_at(cursor_))) {
      cursor_ += unit_bytes_;
    }
    line.is_too_long = line.is_too_long || bytes.size() + (cursor_ - start) > max_line_bytes_;
    if (!line.is_too_long) {
      bytes.append(block_, start, cursor_ - start);
    }
  }
  line.has_ending = unit.has_value();
  cursor_ += line.has_ending ? unit_bytes_ : 0;
  if (unit == '\r' && peek() == '\n') {
    cursor_ += unit_bytes_;
  }
  line.end = block_offset_ + cursor_;
  line.text = clean_text(bytes);
  return line;
}

std::optional<char16_t> LineReader::peek() {
  if (cursor_ == block_.size()) {
    block_offset_ += cursor_;
    cursor_ = 0;
    block_.clear();
    file_.read(block_offset_, kBlockBytes, block_);
  }
  return cursor_ + unit_bytes_ <= block_.size() ? std::optional(unit_at(cursor_)) : std::nullopt;
}

char16_t LineReader::unit_at(size_t place) const {
  const auto first = static_cast<unsigned char>(block_[place]);
  if (unit_bytes_ == 1) {
    return first;
  }
  const auto second = static_cast<unsigned char>(block_[place + 1]);
  return mark_ == kBigEndian ? first << 8 | second : second << 8 | first;
}

}  // namespace sapwood
