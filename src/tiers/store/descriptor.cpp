#include "tiers/store/descriptor.h"

#include <poll.h>
#include <sys/socket.h>
#include <sys/uio.h>

#include <algorithm>
#include <cerrno>
#include <climits>
#include <system_error>
#include <vector>

namespace sapwood::store {
namespace {

// Calls `move(vectors, count, bytes_so_far)`, which answers as readv does, until nothing is left.
bool move_all(Ranges ranges, const auto& move) {
  std::vector<iovec> vectors(ranges.size());
  std::ranges::transform(ranges, vectors.begin(), [](std::span<std::byte> range) {
    return iovec{range.data(), range.size()};
  });
  std::erase_if(vectors, [](const iovec& vector) { return vector.iov_len == 0; });
  std::span<iovec> rest = vectors;
  for (off_t offset = 0; !rest.empty();) {
    ssize_t moved = move(rest.data(), std::min<size_t>(rest.size(), IOV_MAX), offset);
    if (moved < 0 && (errno == EINTR || errno == EAGAIN)) {
      continue;
    }
    if (moved <= 0) {
      errno = moved == 0 ? ENODATA : errno;
      return false;
    }
    offset += moved;
    for (; !rest.empty() && rest.front().iov_len <= moved; rest = rest.subspan(1)) {
      moved -= static_cast<ssize_t>(rest.front().iov_len);
    }
    if (moved > 0) {
      rest.front() = {static_cast<char*>(rest.front().iov_base) + moved,
                      rest.front().iov_len - moved};
    }
  }
  return true;
}

// A blocking socket reports its timeout as a reason to try again.
ssize_t or_timed_out(ssize_t moved) {
  errno = moved < 0 && errno == EAGAIN ? ETIMEDOUT : errno;
  return moved;
}

bool wait_for(int socket, short events, Deadline deadline) {
  for (;;) {
    const auto left =
        std::chrono::ceil<std::chrono::milliseconds>(deadline - Deadline::clock::now());
    if (left.count() <= 0) {
      errno = ETIMEDOUT;
      return false;
    }
    pollfd entry{.fd = socket, .events = events};
    const int ready = poll(&entry, 1, static_cast<int>(left.count()));
    if (ready > 0 || (ready < 0 && errno != EINTR)) {
      return ready > 0;
    }
  }
}

}  // namespace

bool read_file(int file, Ranges ranges) {
  return read_file_at(file, 0, ranges);
}

bool read_file_at(int file, off_t offset, Ranges ranges) {
  return move_all(ranges, [file, offset](iovec* vectors, size_t count, off_t done) {
    return preadv(file, vectors, static_cast<int>(count), offset + done);
  });
}

bool write_file(int file, Ranges ranges) {
  return write_file_at(file, 0, ranges);
}

bool write_file_at(int file, off_t offset, Ranges ranges) {
  return move_all(ranges, [file, offset](iovec* vectors, size_t count, off_t done) {
    return pwritev(file, vectors, static_cast<int>(count), offset + done);
  });
}

bool send_all(int socket, Ranges ranges, Deadline deadline) {
  return move_all(ranges, [socket, deadline](iovec* vectors, size_t count, off_t) -> ssize_t {
    const msghdr message{.msg_iov = vectors, .msg_iovlen = count};
    return wait_for(socket, POLLOUT, deadline)
               ? sendmsg(socket, &message, MSG_NOSIGNAL | MSG_DONTWAIT)
               : -1;
  });
}

std::span<char> receive_some(int socket, std::span<char> buffer, Deadline deadline) {
  while (wait_for(socket, POLLIN, deadline)) {
    const ssize_t received = recv(socket, buffer.data(), buffer.size(), MSG_DONTWAIT);
    if (received > 0) {
      return buffer.first(received);
    }
    if (received == 0) {
      errno = ECONNRESET;
    }
    if (errno != EINTR && errno != EAGAIN) {
      break;
    }
  }
  return {};
}

bool send_blocking(int socket, Ranges ranges, int flags) {
  return move_all(ranges, [socket, flags](iovec* vectors, size_t count, off_t) {
    const msghdr message{.msg_iov = vectors, .msg_iovlen = count};
    return or_timed_out(sendmsg(socket, &message, MSG_NOSIGNAL | flags));
  });
}

bool receive_blocking(int socket, Ranges ranges) {
  return move_all(ranges, [socket](iovec* vectors, size_t count, off_t) {
    msghdr message{.msg_iov = vectors, .msg_iovlen = count};
    return or_timed_out(recvmsg(socket, &message, MSG_WAITALL));
  });
}

std::string last_error() {
  return std::generic_category().message(errno);
}

}  // namespace sapwood::store
