// OpenAI's paged lists, chosen by the query's `after`, `limit` and `order`.
#pragma once

#include <algorithm>
#include <vector>

#include "base/error.h"
#include "server/http/message.h"
#include "server/responses.h"

namespace sapwood {

struct Paging {
  static Result<Paging> read(const HttpRequest& request, size_t default_limit, size_t max_limit);

  // Ids sort by age, so a page can follow an item that has been deleted since.
  bool admits(const std::string& id) const {
    return after.empty() || (is_oldest_first ? id > after : id < after);
  }

  std::string after;
  size_t limit = 0;
  bool is_oldest_first = false;
};

HttpResponse page_response(Json::Array items, bool has_more);

// `records` are oldest first.
template <class Record>
HttpResponse list_response(std::vector<Record> records, const Paging& paging) {
  std::erase_if(records, [&paging](const Record& record) { return !paging.admits(record.id); });
  if (!paging.is_oldest_first) {
    std::ranges::reverse(records);
  }
  Json::Array items;
  while (items.size() < std::min(records.size(), paging.limit)) {
    items.push_back(records[items.size()].to_json());
  }
  return page_response(std::move(items), records.size() > paging.limit);
}

// The record, or the error.
template <class Record>
HttpResponse record_response(const Result<Record>& record) {
  return record ? json_response(record->to_json()) : error_response(record.error());
}

}  // namespace sapwood
