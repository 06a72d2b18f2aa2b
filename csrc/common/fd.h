#pragma once

#include <unistd.h>

#include <utility>

#include "common/status.h"

namespace bps {

// Owns a file descriptor.
class Fd {
 public:
  Fd() = default;
  explicit Fd(int fd) : fd_(fd) {}
  Fd(Fd&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  Fd& operator=(Fd other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~Fd() {
    if (fd_ >= 0) ::close(fd_);
  }

  // Takes a system call's result; throws "cannot <action>" if it failed.
  static Fd checked(int fd, const char* action) {
    if (fd < 0) throw_errno(action);
    return Fd(fd);
  }

  int get() const { return fd_; }
  explicit operator bool() const { return fd_ >= 0; }

 private:
  int fd_ = -1;
};

}  // namespace bps
