// OpenAI's paged lists, chosen by the query's `after`, `limit` and `order`.
#pragma once

#include "base/error.h"
#include "server/batch/storage.h"
#include "server/http/message.h"
#include "server/responses.h"

namespace sapwood {

Result<Paging> read_paging(const HttpRequest& request, size_t default_limit, size_t max_limit);

HttpResponse page_response(Json::Array items, bool has_more);

template <class Record>
HttpResponse list_response(const RecordPage<Record>& page) {
  Json::Array items;
  for (const Record& record : page.records) {
    items.push_back(record.to_json());
  }
  return page_response(std::move(items), page.has_more);
}

// The record, or the error.
template <class Record>
HttpResponse record_response(const Result<Record>& record) {
  return record ? json_response(record->to_json()) : error_response(record.error());
}

}  // namespace sapwood
