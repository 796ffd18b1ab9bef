// The `sapwood` executable.
#include <string_view>
#include <vector>

#include "base/fatal.h"
#include "cli/commands.h"

int main(int count, char** arguments) {
  sapwood::explain_fatal_failures();
  const std::vector<std::string_view> words(arguments + 1, arguments + count);
  return sapwood::cli::run_command_line(words);
}
