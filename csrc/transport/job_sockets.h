#pragma once

#include <cstdint>
#include <set>
#include <vector>

// UCX and ZeroMQ do not show their sockets, so these are found among the process's descriptors by
// their addresses. A forked child lets go of them, and of the job's Unix sockets: while it held
// them, no peer would hear of its parent's death.
namespace bps {

// An IPv4 address times 65536, plus a port.
using TcpAddress = std::uint64_t;

std::set<TcpAddress> tcp_listeners();

// Makes the sockets at or towards some addresses the job's, for as long as it lives.
class JobSockets {
 public:
  JobSockets();
  JobSockets(const JobSockets&) = delete;
  ~JobSockets();

  void add_listener(TcpAddress own);
  void add_peer(TcpAddress remote);

  // Keeps those that exist now from the programs that this process executes.
  void close_on_exec() const;
  // From now on the kernel drops whatever comes to a listener. Connections stay as they are.
  void ignore_newcomers() const;

 private:
  bool has(int fd) const;
  static void after_fork_in_child();

  std::set<TcpAddress> listeners_;
  std::set<TcpAddress> peers_;
};

}  // namespace bps
