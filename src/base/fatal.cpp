#include "base/fatal.h"

#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <exception>
#include <new>

#include "base/check.h"
#include "base/log.h"

namespace sapwood {
namespace {

[[noreturn]] void explain_termination() {
  if (const std::exception_ptr uncaught = std::current_exception()) {
    try {
      std::rethrow_exception(uncaught);
    } catch (const std::bad_alloc&) {
      std::fputs("sapwood: out of host memory; exiting\n", stderr);  // a log line would need some
      std::_Exit(EXIT_FAILURE);
    } catch (const std::exception& failure) {
      exit_at_once(failure.what());
    }
  }
  SAPWOOD_UNREACHABLE();
}

}  // namespace

void exit_at_once(std::string_view reason) {
  log_error("{}; exiting", reason);
  std::_Exit(EXIT_FAILURE);
}

void explain_fatal_failures() {
  std::set_terminate(explain_termination);
  std::signal(SIGXFSZ, SIG_IGN);
}

}  // namespace sapwood
