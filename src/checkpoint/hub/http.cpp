#include "checkpoint/hub/http.h"

#include <curl/curl.h>

#include <array>
#include <cctype>
#include <utility>

#include "base/version.h"

namespace sapwood::hub {
namespace {

// "https://host:port"
std::string_view origin_of(std::string_view url) {
  return url.substr(0, url.find('/', url.find("://") + 3));
}

const char* or_default(const std::string& option) {
  return option.empty() ? nullptr : option.c_str();
}

HubError transfer_error(CURLcode code, std::string_view url, std::string_view detail) {
  const bool distrusted =
      code == CURLE_PEER_FAILED_VERIFICATION || code == CURLE_SSL_CACERT_BADFILE;
  const bool lasting = distrusted || code == CURLE_URL_MALFORMAT ||
                       code == CURLE_UNSUPPORTED_PROTOCOL || code == CURLE_ABORTED_BY_CALLBACK;
  return {format("cannot reach {}: {}{}", origin_of(url),
                 detail.empty() ? curl_easy_strerror(code) : detail,
                 distrusted ? " (SSL_CERT_FILE names the certificates to trust)" : ""),
          !lasting};
}

}  // namespace

void HttpClient::HandleCloser::operator()(void* handle) const {
  curl_easy_cleanup(handle);
}

void trust(void* curl, const Certificates& certificates) {
  if (!certificates.file.empty()) {
    curl_easy_setopt(curl, CURLOPT_CAINFO, certificates.file.c_str());
  }
  if (!certificates.folder.empty()) {
    curl_easy_setopt(curl, CURLOPT_CAPATH, certificates.folder.c_str());
  }
}

HttpClient::HttpClient(const Settings& settings, std::stop_token stop)
    : settings_(settings), stop_(std::move(stop)), handle_(curl_easy_init()) {
  CURL* curl = handle_.get();
  SAPWOOD_CHECK(curl != nullptr);
  curl_easy_setopt(curl, CURLOPT_USERAGENT, format("sapwood/{}", version()).c_str());
  curl_easy_setopt(curl, CURLOPT_PROTOCOLS_STR, "http,https");
  curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
  curl_easy_setopt(curl, CURLOPT_BUFFERSIZE, 512L << 10);
  curl_easy_setopt(curl, CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
  curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, on_body);
  curl_easy_setopt(curl, CURLOPT_XFERINFOFUNCTION, on_progress);
  curl_easy_setopt(curl, CURLOPT_NOPROGRESS, 0L);
  curl_easy_setopt(curl, CURLOPT_LOW_SPEED_LIMIT, 1L);
  trust(curl, settings.certificates);
}

void HttpClient::send(const HttpRequest& request) {
  CURL* curl = handle_.get();
  const bool at_endpoint = origin_of(request.url) == origin_of(settings_.endpoint);
  const bool is_plain = request.url.starts_with("http:");
  const std::string range = request.first_byte > 0 ? format("{}-", request.first_byte) : "";
  std::array<char, CURL_ERROR_SIZE> detail{};
  curl_easy_setopt(curl, CURLOPT_URL, request.url.c_str());
  curl_easy_setopt(curl, request.receive ? CURLOPT_HTTPGET : CURLOPT_NOBODY, 1L);
  curl_easy_setopt(curl, CURLOPT_RANGE, or_default(range));
  curl_easy_setopt(curl, CURLOPT_XOAUTH2_BEARER,
                   at_endpoint ? or_default(settings_.token) : nullptr);
  curl_easy_setopt(curl, CURLOPT_PROXY, is_plain ? or_default(settings_.http_proxy) : nullptr);
  curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT, static_cast<long>(request.timeout_seconds));
  curl_easy_setopt(curl, CURLOPT_LOW_SPEED_TIME, static_cast<long>(request.timeout_seconds));
  curl_easy_setopt(curl, CURLOPT_WRITEDATA, this);
  curl_easy_setopt(curl, CURLOPT_XFERINFODATA, this);
  curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, detail.data());
  request_ = &request;
  const CURLcode code = curl_easy_perform(curl);
  request_ = nullptr;
  curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, nullptr);
  if (receive_error_) {
    std::rethrow_exception(std::exchange(receive_error_, nullptr));
  }
  if (code != CURLE_OK) {
    throw transfer_error(code, request.url, detail.data());
  }
}

int HttpClient::status() const {
  long status = 0;
  curl_easy_getinfo(handle_.get(), CURLINFO_RESPONSE_CODE, &status);
  return static_cast<int>(status);
}

std::string HttpClient::header(const char* name) const {
  curl_header* found = nullptr;
  const CURLHcode code = curl_easy_header(handle_.get(), name, 0, CURLH_HEADER, -1, &found);
  return code == CURLHE_OK ? found->value : "";
}

std::string HttpClient::redirect_url() const {
  const char* url = nullptr;
  curl_easy_getinfo(handle_.get(), CURLINFO_REDIRECT_URL, &url);
  return url != nullptr ? url : "";
}

size_t HttpClient::on_body(char* data, size_t size, size_t count, void* self) {
  auto& client = *static_cast<HttpClient*>(self);
  try {
    if (client.status() / 100 == 2) {
      client.request_->receive({data, size * count});
    }
    return size * count;
  } catch (...) {
    client.receive_error_ = std::current_exception();
    return 0;
  }
}

int HttpClient::on_progress(void* self, int64_t, int64_t, int64_t, int64_t) {
  return static_cast<HttpClient*>(self)->stop_.stop_requested() ? 1 : 0;
}

std::string escape_url(std::string_view text, std::string_view kept) {
  const std::string plain = format("-._~{}", kept);
  std::string escaped;
  for (const char letter : text) {
    const auto byte = static_cast<unsigned char>(letter);
    const bool is_plain = std::isalnum(byte) != 0 || plain.find(letter) != std::string::npos;
    escaped += is_plain ? std::string(1, letter) : format("%{:02X}", byte);
  }
  return escaped;
}

}  // namespace sapwood::hub
