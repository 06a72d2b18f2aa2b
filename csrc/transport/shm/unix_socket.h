#pragma once

#include <cstdint>
#include <span>
#include <string>

#include "common/fd.h"

// Non-blocking packet sockets in the abstract namespace, which leaves no file behind. That
// namespace has no permissions, so both ends check that the other belongs to the same user.
namespace bps::unix_socket {

enum class Outcome : std::uint8_t { kDone, kLater, kClosed };

std::string random_name();
// Whether either end of this descriptor has such a name.
bool is_of_a_job(int fd);
Fd listen(const std::string& name);

// These two return an empty Fd if there is nobody of this user at the other end.
Fd connect(const std::string& name);
Fd accept(const Fd& listener);

// `attached` is a descriptor to pass along, or -1.
Outcome send(const Fd& socket, std::span<const std::byte> packet, int attached);
// Throws ProtocolError unless the packet fills `packet` exactly.
Outcome receive(const Fd& socket, std::span<std::byte> packet, Fd& attached);

}  // namespace bps::unix_socket
