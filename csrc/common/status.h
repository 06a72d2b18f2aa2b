#pragma once

#include <cerrno>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <system_error>

namespace bps {

// These values travel on the wire.
enum class Code : std::uint8_t {
  kOk = 0,
  kInvalid = 1,   // a caller's argument
  kMismatch = 2,  // the ranks disagree; the job stays usable
  kPeerLost = 3,  // a process died, fell silent or left
  kTimeout = 4,
  kClosed = 5,  // this process is not, or no longer, part of a job
  kInternal = 6,
  kDeadlock = 7,  // the ranks wait for each other
};

struct Status {
  Code code = Code::kOk;
  std::string message;

  bool ok() const { return code == Code::kOk; }
};

class Error : public std::runtime_error {
 public:
  Error(Code code, const std::string& message) : std::runtime_error(message), code_(code) {}

  Status status() const { return {code_, what()}; }

 private:
  Code code_;
};

// Bytes from a peer that break the protocol.
class ProtocolError : public Error {
 public:
  explicit ProtocolError(const std::string& message) : Error(Code::kInternal, message) {}
};

inline Status status_of(const std::exception& error) {
  const auto* ours = dynamic_cast<const Error*>(&error);
  return ours != nullptr ? ours->status() : Status{Code::kInternal, error.what()};
}

[[noreturn]] inline void throw_errno(const char* action) {
  const int number = errno;
  std::string message = std::string("cannot ") + action + ": ";
  message += std::generic_category().message(number);
  if (number == EMFILE) message += "; raise the limit with `ulimit -n`";
  throw Error(Code::kInternal, message);
}

}  // namespace bps
