#include "server/api/listing.h"

#include <charconv>

namespace sapwood {

Result<Paging> read_paging(const HttpRequest& request, size_t default_limit, size_t max_limit) {
  const std::string order = request.parameter("order");
  if (!order.empty() && order != "asc" && order != "desc") {
    return Error{.message = "order must be asc or desc", .param = "order"};
  }
  Paging paging{request.parameter("after"), default_limit, order == "asc"};
  if (const std::string limit = request.parameter("limit"); !limit.empty()) {
    const char* end = limit.data() + limit.size();
    const auto [stop, failure] = std::from_chars(limit.data(), end, paging.limit);
    if (failure != std::errc() || stop != end || paging.limit < 1 || paging.limit > max_limit) {
      return Error{.message = format("limit must be from 1 to {}", max_limit), .param = "limit"};
    }
  }
  return paging;
}

HttpResponse page_response(Json::Array items, bool has_more) {
  Json page = Json::object({{"object", "list"},
                            {"first_id", items.empty() ? Json() : items.front()["id"]},
                            {"last_id", items.empty() ? Json() : items.back()["id"]},
                            {"has_more", has_more}});
  page.set("data", std::move(items));
  return json_response(page);
}

}  // namespace sapwood
