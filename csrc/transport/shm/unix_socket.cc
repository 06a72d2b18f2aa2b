#include "transport/shm/unix_socket.h"

#include <sys/socket.h>
#include <sys/un.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <random>

#include "common/text.h"

namespace bps::unix_socket {
namespace {

constexpr std::string_view kPrefix = "byteps_like-";

struct Address {
  explicit Address(const std::string& name) {
    if (name.size() >= sizeof raw.sun_path) throw Error(Code::kInvalid, "socket name too long");
    raw.sun_family = AF_UNIX;
    name.copy(raw.sun_path + 1, name.size());
    size = static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + 1 + name.size());
  }
  const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&raw); }

  sockaddr_un raw{};
  socklen_t size;
};

// One packet, with room for one descriptor.
struct Envelope {
  Envelope(void* data, std::size_t size) : content{data, size} {
    header.msg_iov = &content;
    header.msg_iovlen = 1;
    header.msg_control = control.data();
    header.msg_controllen = CMSG_LEN(sizeof(int));
  }

  iovec content;
  msghdr header{};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
};

Fd open_socket() {
  return Fd::checked(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK | SOCK_CLOEXEC, 0),
                     "open a Unix socket");
}

bool same_user(const Fd& socket) {
  ucred peer{};
  socklen_t size = sizeof peer;
  return getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 &&
         peer.uid == geteuid();
}

Outcome outcome_of_errno() {
  const bool passing = errno == EAGAIN || errno == EINTR || errno == ETOOMANYREFS ||
                       errno == ENOBUFS || errno == ENOMEM;
  return passing ? Outcome::kLater : Outcome::kClosed;
}

}  // namespace

std::string random_name() {
  std::random_device random;
  return cat(kPrefix, getpid(), "-", random(), "-", random());
}

bool is_of_a_job(int fd) {
  return std::ranges::any_of(std::array{getsockname, getpeername}, [fd](auto ask) {
    sockaddr_un address{};
    socklen_t size = sizeof address;
    return ask(fd, reinterpret_cast<sockaddr*>(&address), &size) == 0 &&
           address.sun_family == AF_UNIX && address.sun_path[0] == '\0' &&
           std::string_view(address.sun_path + 1, kPrefix.size()) == kPrefix;
  });
}

Fd listen(const std::string& name) {
  Fd listener = open_socket();
  const Address address(name);
  if (bind(listener.get(), address.get(), address.size) != 0) throw_errno("bind a Unix socket");
  if (::listen(listener.get(), SOMAXCONN) != 0) throw_errno("listen on a Unix socket");
  return listener;
}

Fd connect(const std::string& name) {
  Fd socket = open_socket();
  const Address address(name);
  if (::connect(socket.get(), address.get(), address.size) != 0) {
    if (errno == EAGAIN) throw_errno("connect to a local peer (raise net.core.somaxconn)");
    return {};
  }
  return same_user(socket) ? std::move(socket) : Fd();
}

Fd accept(const Fd& listener) {
  Fd socket(accept4(listener.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC));
  if (!socket && (errno == EMFILE || errno == ENFILE)) throw_errno("accept a local peer");
  return socket && same_user(socket) ? std::move(socket) : Fd();
}

Outcome send(const Fd& socket, std::span<const std::byte> packet, int attached) {
  Envelope envelope(const_cast<std::byte*>(packet.data()), packet.size());
  if (attached >= 0) {
    auto* rights = reinterpret_cast<cmsghdr*>(envelope.control.data());
    rights->cmsg_level = SOL_SOCKET;
    rights->cmsg_type = SCM_RIGHTS;
    rights->cmsg_len = CMSG_LEN(sizeof(int));
    std::memcpy(CMSG_DATA(rights), &attached, sizeof attached);
  } else {
    envelope.header.msg_controllen = 0;
  }
  return sendmsg(socket.get(), &envelope.header, MSG_NOSIGNAL) >= 0 ? Outcome::kDone
                                                                    : outcome_of_errno();
}

Outcome receive(const Fd& socket, std::span<std::byte> packet, Fd& attached) {
  Envelope envelope(packet.data(), packet.size());
  const ssize_t size = recvmsg(socket.get(), &envelope.header, MSG_CMSG_CLOEXEC | MSG_TRUNC);
  if (size < 0) return outcome_of_errno();
  const cmsghdr* rights = CMSG_FIRSTHDR(&envelope.header);
  if (rights != nullptr && rights->cmsg_type == SCM_RIGHTS) {
    int fd = -1;
    std::memcpy(&fd, CMSG_DATA(rights), sizeof fd);
    attached = Fd(fd);
  }
  if (size == 0) return Outcome::kClosed;
  if (static_cast<std::size_t>(size) != packet.size()) {
    throw ProtocolError("a packet of the wrong size");
  }
  if ((envelope.header.msg_flags & MSG_CTRUNC) != 0 && !attached) {
    errno = EMFILE;
    throw_errno("receive shared memory");
  }
  return Outcome::kDone;
}

}  // namespace bps::unix_socket
