// The address rule is applied as each socket is opened. That is after names are resolved and for
// every redirect, so no spelling of a host and no answer from DNS gets around it. A proxy would,
// and so none is used.
#include "media/download.h"

#include <curl/curl.h>
#include <netdb.h>
#include <sys/socket.h>

#include <cmath>
#include <memory>
#include <utility>

#include "checkpoint/hub/http.h"

namespace sapwood::media {
namespace {

constexpr long kMaxRedirects = 5;

struct Transfer {
  const SourceRules& rules;
  const std::function<bool()>& is_wanted;
  std::string body{};
  bool met_forbidden_address = false;
  bool is_too_large = false;
};

std::optional<Address> address_of(const curl_sockaddr& peer) {
  char text[NI_MAXHOST];
  const int failure =
      getnameinfo(&peer.addr, peer.addrlen, text, sizeof text, nullptr, 0, NI_NUMERICHOST);
  return failure == 0 ? parse_address(text) : std::nullopt;
}

curl_socket_t open_socket(void* context, curlsocktype /*purpose*/, curl_sockaddr* peer) {
  Transfer& transfer = *static_cast<Transfer*>(context);
  const std::optional<Address> address = address_of(*peer);
  if (!address || !may_connect(*address, transfer.rules.allowed_networks)) {
    transfer.met_forbidden_address = true;
    return CURL_SOCKET_BAD;
  }
  return socket(peer->family, peer->socktype | SOCK_CLOEXEC, peer->protocol);
}

size_t receive(char* data, size_t /*size*/, size_t bytes, void* context) {
  Transfer& transfer = *static_cast<Transfer*>(context);
  if (transfer.body.size() + bytes > transfer.rules.max_bytes) {
    transfer.is_too_large = true;
    return 0;
  }
  transfer.body.append(data, bytes);
  return bytes;
}

int check_wanted(void* context, curl_off_t, curl_off_t, curl_off_t, curl_off_t) {
  return static_cast<Transfer*>(context)->is_wanted() ? 0 : 1;
}

}  // namespace

Result<std::string> download(const std::string& url, const SourceRules& rules,
                             const std::function<bool()>& is_wanted) {
  const std::unique_ptr<CURL, decltype(&curl_easy_cleanup)> owner(curl_easy_init(),
                                                                  curl_easy_cleanup);
  CURL* handle = owner.get();
  SAPWOOD_CHECK(handle != nullptr);
  if (url.find('\0') != std::string::npos ||
      curl_easy_setopt(handle, CURLOPT_URL, url.c_str()) != CURLE_OK) {
    return invalid("its URL is malformed");
  }
  Transfer transfer{rules, is_wanted};
  hub::trust(handle, hub::Certificates::from_environment());
  curl_easy_setopt(handle, CURLOPT_PROTOCOLS_STR, "http,https");
  curl_easy_setopt(handle, CURLOPT_PROXY, "");
  curl_easy_setopt(handle, CURLOPT_OPENSOCKETFUNCTION, open_socket);
  curl_easy_setopt(handle, CURLOPT_OPENSOCKETDATA, &transfer);
  curl_easy_setopt(handle, CURLOPT_WRITEFUNCTION, receive);
  curl_easy_setopt(handle, CURLOPT_WRITEDATA, &transfer);
  curl_easy_setopt(handle, CURLOPT_XFERINFOFUNCTION, check_wanted);
  curl_easy_setopt(handle, CURLOPT_XFERINFODATA, &transfer);
  curl_easy_setopt(handle, CURLOPT_NOPROGRESS, 0L);
  curl_easy_setopt(handle, CURLOPT_NOSIGNAL, 1L);
  curl_easy_setopt(handle, CURLOPT_FOLLOWLOCATION, 1L);
  curl_easy_setopt(handle, CURLOPT_MAXREDIRS, kMaxRedirects);
  curl_easy_setopt(handle, CURLOPT_FAILONERROR, 1L);
  curl_easy_setopt(handle, CURLOPT_MAXFILESIZE_LARGE, static_cast<curl_off_t>(rules.max_bytes));
  curl_easy_setopt(handle, CURLOPT_TIMEOUT_MS, std::lround(rules.timeout_seconds * 1000));
  curl_easy_setopt(handle, CURLOPT_USERAGENT, "sapwood");

  const CURLcode outcome = curl_easy_perform(handle);
  if (outcome == CURLE_OK) {
    return std::move(transfer.body);
  }
  if (transfer.is_too_large || outcome == CURLE_FILESIZE_EXCEEDED) {
    return invalid("it has more than {} bytes", rules.max_bytes);
  }
  if (transfer.met_forbidden_address && outcome == CURLE_COULDNT_CONNECT) {
    return invalid("its address is not public, and not within --allowed-media-networks");
  }
  if (long status = 0; outcome == CURLE_HTTP_RETURNED_ERROR) {
    curl_easy_getinfo(handle, CURLINFO_RESPONSE_CODE, &status);
    return invalid("its server answered with status {}", status);
  }
  return invalid("its download failed: {}", curl_easy_strerror(outcome));
}

}  // namespace sapwood::media
