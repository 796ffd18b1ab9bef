// /v1/files
#include <algorithm>

#include "base/log.h"
#include "base/utf8.h"
#include "server/api/listing.h"
#include "server/api/routes.h"
#include "server/api/settings.h"
#include "server/batch/queue.h"
#include "server/http/multipart.h"

namespace sapwood {
namespace {

constexpr size_t kMaxListedFiles = 10'000;
constexpr size_t kPieceBytes = 512 << 10;

// Reads a piece only when the client has taken the one before.
class FileSource final : public BodySource {
 public:
  FileSource(const std::string& path, int64_t bytes, Wake wake)
      : file_(path, DiskFile::Mode::kRead), bytes_(bytes), wake_(std::move(wake)) {
    wake_();
  }

  bool has_heavy_work() const override { return true; }
  bool has_failed() const override { return has_failed_; }

  bool produce(std::string& out) override {
    const size_t wanted = std::min<size_t>(bytes_ - offset_, kPieceBytes);
    try {
      if (file_.read(offset_, wanted, out) < wanted) {
        throw std::runtime_error("a stored file is shorter than its record says");
      }
    } catch (const std::runtime_error& error) {
      log_error("{}", error.what());
      has_failed_ = true;
    }
    offset_ += wanted;
    if (offset_ < bytes_) {
      wake_();
    }
    return offset_ == bytes_;
  }

 private:
  DiskFile file_;
  const int64_t bytes_;
  const Wake wake_;
  int64_t offset_ = 0;
  bool has_failed_ = false;
};

Storage& storage_of(const Call& call) {
  return call.service.batches->storage();
}

}  // namespace

Result<HttpResponse> routes::upload_file(Call& call) {
  const auto parts = parse_form(call.request.header("content-type"), call.request.body);
  if (!parts) {
    return parts.error();
  }
  const FormPart* file = nullptr;
  std::string_view purpose;
  for (const FormPart& part : *parts) {
    if (part.name == "file") {
      file = &part;
    } else if (part.name == "purpose") {
      purpose = part.content;
    } else if (part.name.starts_with("expires_after")) {
      call.fields.fail("expires_after", "is not supported: a file is kept until it is deleted");
    }
  }
  if (file == nullptr || !file->filename || file->filename->size() > kMaxNameBytes) {
    call.fields.fail("file", format("must be a file, named in at most {} bytes", kMaxNameBytes));
  }
  if (purpose.empty() || purpose.size() > kMaxNameBytes) {
    call.fields.fail("purpose", "is required, and is \"batch\" for the input of a batch");
  }
  if (call.fields.failed()) {
    return call.fields.error();
  }
  const FileRecord stored =
      storage_of(call).add_file(repair_utf8(*file->filename), repair_utf8(purpose), file->content);
  return json_response(stored.to_json());
}

Result<HttpResponse> routes::list_files(Call& call) {
  const Result<Paging> paging = read_paging(call.request, kMaxListedFiles, kMaxListedFiles);
  if (!paging) {
    return paging.error();
  }
  return list_response(storage_of(call).files(*paging, call.request.parameter("purpose")));
}

Result<HttpResponse> routes::retrieve_file(Call& call) {
  return record_response(storage_of(call).file(call.path_id));
}

Result<HttpResponse> routes::file_content(Call& call) {
  const Result<FileRecord> file = storage_of(call).file(call.path_id);
  if (!file) {
    return file.error();
  }
  const std::string path = storage_of(call).data_path(*file);
  return HttpResponse{.headers = {{"Content-Type", "application/octet-stream"},
                                  {"X-Content-Type-Options", "nosniff"}},
                      .source = std::make_unique<FileSource>(path, file->bytes, call.wake),
                      .streamed = true};
}

Result<HttpResponse> routes::delete_file(Call& call) {
  if (const Status removed = storage_of(call).remove_file(call.path_id); !removed) {
    return removed.error();
  }
  return json_response(Json::object({{"id", call.path_id}, {"object", "file"}, {"deleted", true}}));
}

}  // namespace sapwood
