#include "server/job.h"

#include "server/json_writer.h"
#include "server/responses.h"

namespace sapwood {

void ReplyWriter::write_failure(std::string& out, std::string_view cause) {
  out += sapwood::format("data: {}\n\n{}", error_response(500, cause).body, kDoneEvent);
}

}  // namespace sapwood
