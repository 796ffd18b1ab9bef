#include "checkpoint/hub/repository.h"

#include <algorithm>
#include <charconv>

#include "base/json.h"
#include "checkpoint/file.h"

namespace sapwood::hub {
namespace {

constexpr int kMaxRedirects = 10;
constexpr size_t kMaxListingBytes = 64 << 20;

// W/"abc" becomes abc.
std::string bare_etag(std::string etag) {
  etag.erase(0, etag.starts_with("W/") ? 2 : 0);
  std::erase(etag, '"');
  return etag;
}

int64_t parse_count(std::string_view text) {
  int64_t count = -1;
  std::from_chars(text.begin(), text.end(), count);
  return count;
}

}  // namespace

Repository::Repository(const Settings& settings, std::string id, std::stop_token stop)
    : settings_(settings), id_(std::move(id)), http_(settings, std::move(stop)) {}

Listing Repository::list(const std::string& revision) {
  const std::string nonsense = format("{} does not answer like a model hub", settings_.endpoint);
  std::string body;
  const auto receive = [&](std::string_view bytes) {
    if (body.append(bytes).size() > kMaxListingBytes) {
      throw HubError(nonsense, false);
    }
  };
  const std::string url =
      format("{}/api/models/{}/revision/{}", settings_.endpoint, id_, escape_url(revision));
  request({url, 0, settings_.metadata_timeout_seconds, receive}, "revision " + revision);

  const Result<Json> parsed = Json::parse(body);
  const Json reply = parsed ? *parsed : Json();
  if (!reply["sha"].is_string() || !is_commit(reply["sha"].as_string()) ||
      !reply["siblings"].is_array()) {
    throw HubError(nonsense, false);
  }
  Listing listing{.commit = reply["sha"].as_string()};
  for (const Json& sibling : reply["siblings"].as_array()) {
    const Json& name = sibling["rfilename"];
    if (name.is_string() && stays_inside_folder(name.as_string())) {
      listing.file_names.push_back(name.as_string());
    }
  }
  return listing;
}

RemoteFile Repository::describe(const std::string& commit, const std::string& name) {
  request({file_url(commit, name), 0, settings_.metadata_timeout_seconds}, name);
  const bool linked = !http_.header("X-Linked-Size").empty();
  const std::string linked_etag = http_.header("X-Linked-Etag");
  RemoteFile file{.commit = commit,
                  .name = name,
                  .etag = bare_etag(linked_etag.empty() ? http_.header("ETag") : linked_etag),
                  .bytes = parse_count(http_.header(linked ? "X-Linked-Size" : "Content-Length"))};
  if (file.bytes < 0 || file.etag.empty() || file.etag[0] == '.' ||
      escape_url(file.etag) != file.etag) {
    throw HubError(format("{} gives no usable size and ETag for {}", settings_.endpoint, name),
                   false);
  }
  return file;
}

void Repository::fetch(const RemoteFile& file, int64_t first_byte,
                       const std::function<void(std::string_view)>& receive) {
  int64_t unwanted_bytes = first_byte;  // if the server ignores the range and starts from byte 0
  const auto receive_wanted = [&](std::string_view bytes) {
    const int64_t skipped = http_.status() == 206 ? 0 : std::min(unwanted_bytes, std::ssize(bytes));
    unwanted_bytes -= skipped;
    receive(bytes.substr(skipped));
  };
  request({file_url(file.commit, file.name), first_byte, settings_.download_timeout_seconds,
           receive_wanted},
          file.name);
}

std::string Repository::file_url(const std::string& commit, const std::string& name) const {
  return format("{}/{}/resolve/{}/{}", settings_.endpoint, id_, commit, escape_url(name, "/"));
}

void Repository::request(HttpRequest request, std::string_view subject) {
  for (int redirects = 0; redirects <= kMaxRedirects; ++redirects) {
    http_.send(request);
    request.url = http_.redirect_url();
    if (request.url.empty() && http_.status() / 100 != 2) {
      throw refusal(subject);
    }
    // The redirect to a large file's storage already says all that a HEAD request asks.
    const bool described = !request.receive && !http_.header("X-Linked-Size").empty();
    if (request.url.empty() || described) {
      return;
    }
  }
  throw HubError(format("{} redirects {} in a circle", settings_.endpoint, subject), false);
}

HubError Repository::refusal(std::string_view subject) const {
  const int status = http_.status();
  const std::string code = http_.header("X-Error-Code");
  const std::string_view token_advice = settings_.token.empty()
                                            ? "set HF_TOKEN to an access token"
                                            : "check that your token is valid and has access";
  if (code == "GatedRepo") {
    return {format("{} is gated: accept its terms at {}/{} and {}", id_, settings_.endpoint, id_,
                   token_advice),
            false};
  }
  if (code == "RevisionNotFound" || code == "EntryNotFound") {
    return {format("{} has no {}", id_, subject), false};
  }
  if (status == 401 || status == 403 || status == 404) {
    return {format("{} is not a folder here, and {} answers HTTP {} for its {}: check the "
                   "spelling, or if the model is private, {}",
                   id_, settings_.endpoint, status, subject, token_advice),
            false};
  }
  return {format("{} answers HTTP {} for {}", settings_.endpoint, status, subject),
          status >= 500 || status == 408 || status == 429};
}

bool is_repository_id(std::string_view text) {
  const auto is_name = [](std::string_view name) {
    return !name.empty() && escape_url(name) == name && name[0] != '.' && name[0] != '~' &&
           name.find("--") == std::string_view::npos;
  };
  const size_t slash = text.find('/');
  return is_name(text.substr(0, slash)) &&
         (slash == std::string_view::npos || is_name(text.substr(slash + 1)));
}

bool is_commit(std::string_view text) {
  return text.size() == 40 && text.find_first_not_of("0123456789abcdef") == std::string_view::npos;
}

}  // namespace sapwood::hub
