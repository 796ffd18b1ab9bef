// Builds a Json from the events of nlohmann's parser.
#include <nlohmann/json.hpp>

#include <limits>
#include <unordered_map>

#include "base/json.h"
#include "base/utf8.h"

namespace sapwood {
namespace {

void merge_repeated_keys(Json::Object& members) {
  if (members.size() < 2) {
    return;
  }
  Json::Object merged;
  merged.reserve(members.size());  // so that the views below stay valid
  std::unordered_map<std::string_view, size_t> places(members.size());
  for (Json::Member& member : members) {
    merged.push_back(std::move(member));
    const auto [place, is_new] = places.try_emplace(merged.back().first, merged.size() - 1);
    if (!is_new) {
      merged[place->second].second = std::move(merged.back().second);
      merged.pop_back();
    }
  }
  members = std::move(merged);
}

class TreeBuilder {
 public:
  bool null() { return add(nullptr); }
  bool boolean(bool value) { return add(value); }
  bool number_integer(int64_t value) { return add(value); }
  bool number_unsigned(uint64_t value) {
    const bool fits = value <= std::numeric_limits<int64_t>::max();
    return fits ? add(value) : add(static_cast<double>(value));
  }
  bool number_float(double value, const std::string& /*text*/) { return add(value); }
  bool string(const std::string& value) { return add(value); }
  static bool binary(const nlohmann::json::binary_t& /*value*/) { return false; }

  bool start_array(size_t /*size*/) { return open(Json::array()); }
  bool end_array() { return close(); }
  bool start_object(size_t /*size*/) { return open(Json::object()); }
  bool key(const std::string& name) {
    open_.back().as_object().emplace_back(name, nullptr);
    return true;
  }
  bool end_object() {
    merge_repeated_keys(open_.back().as_object());
    return close();
  }

  bool parse_error(size_t /*position*/, const std::string& /*token*/, const std::exception& error) {
    // The library's text starts with its own error code and may end with a long piece of input.
    std::string_view text = error.what();
    text.remove_prefix(text.find("] ") + 2);
    problem_ = repair_utf8(text.substr(0, 200));
    return false;
  }

  Result<Json> finish() && {
    if (!problem_.empty()) {
      return invalid("invalid JSON: {}", problem_);
    }
    return std::move(root_);
  }

 private:
  bool add(Json value) {
    if (open_.empty()) {
      root_ = std::move(value);
    } else if (open_.back().is_array()) {
      open_.back().push_back(std::move(value));
    } else {
      open_.back().as_object().back().second = std::move(value);
    }
    return true;
  }

  bool open(Json container) {
    if (open_.size() == Json::kMaxDepth) {
      problem_ = sapwood::format("nested more than {} levels deep", Json::kMaxDepth);
      return false;
    }
    open_.push_back(std::move(container));
    return true;
  }

  bool close() {
    Json container = std::move(open_.back());
    open_.pop_back();
    return add(std::move(container));
  }

  std::vector<Json> open_;
  Json root_;
  std::string problem_;
};

}  // namespace

Result<Json> Json::parse(std::string_view text) {
  // The library would take it for the end of the text, and accept whatever follows.
  if (const size_t offset = text.find('\0'); offset != std::string_view::npos) {
    return invalid("invalid JSON: a NUL byte at offset {}", offset);
  }
  TreeBuilder builder;
  nlohmann::json::sax_parse(text, &builder);
  return std::move(builder).finish();
}

}  // namespace sapwood
