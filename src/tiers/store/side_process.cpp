#include "tiers/store/side_process.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <array>
#include <csignal>

namespace sapwood::store {
namespace {

constexpr int kFirstDescriptor = 3;

// Returns an error number. The child gets no other descriptor of the server's, such as a listener.
int spawn(pid_t& id, std::vector<std::string>& command, std::span<const int> descriptors) {
  const int end = kFirstDescriptor + static_cast<int>(descriptors.size());
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  std::vector<Descriptor> copies;  // above the numbers that they go to, so none is overwritten
  copies.reserve(descriptors.size());
  for (int target = kFirstDescriptor; target < end; ++target) {
    copies.emplace_back(fcntl(descriptors[target - kFirstDescriptor], F_DUPFD_CLOEXEC, end));
    posix_spawn_file_actions_adddup2(&actions, copies.back().number(), target);
  }
  posix_spawn_file_actions_addclosefrom_np(&actions, end);
  posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  posix_spawn_file_actions_adddup2(&actions, STDERR_FILENO, STDOUT_FILENO);

  // In a session of its own, Ctrl-C does not end it while the server drains.
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  sigset_t none;
  sigemptyset(&none);
  posix_spawnattr_setsigmask(&attributes, &none);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETSID);

  std::vector<char*> words(command.size() + 1);
  for (size_t index = 0; index < command.size(); ++index) {
    words[index] = command[index].data();
  }
  const int error = posix_spawnp(&id, words[0], &actions, &attributes, words.data(), environ);
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&actions);
  return error;
}

}  // namespace

Result<std::unique_ptr<SideProcess>> SideProcess::start(std::vector<std::string> command,
                                                        std::span<const int> descriptors) {
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    return invalid("cannot make a socket: {}", last_error());
  }
  Descriptor ours(ends[0]);
  const Descriptor theirs(ends[1]);
  std::vector<int> passed{theirs.number()};
  passed.insert(passed.end(), descriptors.begin(), descriptors.end());
  pid_t id = 0;
  if (const int error = spawn(id, command, passed)) {
    errno = error;
    return invalid("cannot run {}: {}", command.front(), last_error());
  }
  return std::make_unique<SideProcess>(id, std::move(ours));
}

SideProcess::~SideProcess() {
  kill(id_, SIGKILL);
  TEMP_FAILURE_RETRY(waitpid(id_, nullptr, 0));
}

Result<Json> SideProcess::call(const Json& request, std::chrono::milliseconds timeout) {
  const Deadline deadline = Deadline::clock::now() + timeout;
  std::string line = request.dump() + '\n';
  const std::array ranges{std::as_writable_bytes(std::span(line))};
  bool working = send_all(socket_.number(), ranges, deadline);
  line.clear();
  std::array<char, 16384> buffer{};
  while (working && !line.ends_with('\n')) {
    const std::span<char> bytes = receive_some(socket_.number(), buffer, deadline);
    working = !bytes.empty();
    line.append(bytes.begin(), bytes.end());
  }
  if (!working) {
    return invalid("the side process {}", errno == ETIMEDOUT ? "did not answer in time" : "ended");
  }
  return Json::parse(line);
}

}  // namespace sapwood::store
