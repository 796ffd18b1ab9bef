// One model's repository, as the hub's API shows it. Every call may throw a HubError.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "checkpoint/hub/http.h"

namespace sapwood::hub {

struct Listing {
  std::string commit;
  std::vector<std::string> file_names;
};

struct RemoteFile {
  std::string commit;
  std::string name;
  std::string etag;  // names the content, and is safe as a file name
  int64_t bytes = 0;
};

// For one thread at a time.
class Repository {
 public:
  Repository(const Settings& settings, std::string id, std::stop_token stop = {});

  Listing list(const std::string& revision);
  RemoteFile describe(const std::string& commit, const std::string& name);

  // Passes on the file from `first_byte` to its end, in order.
  void fetch(const RemoteFile& file, int64_t first_byte,
             const std::function<void(std::string_view)>& receive);

 private:
  std::string file_url(const std::string& commit, const std::string& name) const;

  // Follows redirects, and throws unless the last reply is a success. `subject` is for messages.
  void request(HttpRequest request, std::string_view subject);
  HubError refusal(std::string_view subject) const;

  const Settings& settings_;
  std::string id_;
  HttpClient http_;
};

// Whether `text` has the form "name" or "owner/name".
bool is_repository_id(std::string_view text);

bool is_commit(std::string_view text);

}  // namespace sapwood::hub
