// /v1/batches
#include "server/api/listing.h"
#include "server/api/routes.h"
#include "server/api/settings.h"
#include "server/batch/queue.h"

namespace sapwood {
namespace {

constexpr size_t kDefaultListedBatches = 20;
constexpr size_t kMaxListedBatches = 100;
constexpr size_t kMaxMetadataBytes = 64 << 10;
constexpr size_t kMaxMetadataPairs = 16;

bool is_metadata(const Json& value) {
  const auto has_text = [](const Json::Member& member) { return member.second.is_string(); };
  return value.is_object() && value.as_object().size() <= kMaxMetadataPairs &&
         std::ranges::all_of(value.as_object(), has_text) &&
         value.dump().size() <= kMaxMetadataBytes;
}

}  // namespace

Result<HttpResponse> routes::create_batch(Call& call) {
  Fields& fields = call.fields;
  fields.refuse({"output_expires_after"});
  BatchRecord batch{
      .endpoint = fields.text("endpoint", kMaxNameBytes).value_or(""),
      .input_file_id = fields.text("input_file_id", kMaxNameBytes).value_or(""),
      .completion_window = fields.text("completion_window", kMaxNameBytes).value_or("24h"),
      .metadata = fields.get("metadata")};
  if (batch.input_file_id.empty()) {
    fields.fail("input_file_id", "is required");
  }
  if (const Status known = check_batch_endpoint(batch.endpoint); !known) {
    fields.fail("endpoint", known.error().message);
  }
  if (!batch.metadata.is_null() && !is_metadata(batch.metadata)) {
    fields.fail("metadata", format("must be an object of at most {} strings, in at most {}",
                                   kMaxMetadataPairs, format_bytes(kMaxMetadataBytes)));
  }
  if (fields.failed()) {
    return fields.error();
  }
  return record_response(call.service.batches->create(std::move(batch)));
}

Result<HttpResponse> routes::list_batches(Call& call) {
  const auto paging = read_paging(call.request, kDefaultListedBatches, kMaxListedBatches);
  if (!paging) {
    return paging.error();
  }
  return list_response(call.service.batches->storage().batches(*paging));
}

Result<HttpResponse> routes::retrieve_batch(Call& call) {
  return record_response(call.service.batches->storage().batch(call.path_id));
}

Result<HttpResponse> routes::cancel_batch(Call& call) {
  return record_response(call.service.batches->cancel(call.path_id));
}

}  // namespace sapwood
