#pragma once

#include <deque>
#include <map>
#include <optional>
#include <set>

#include "transport/memory/pool.h"
#include "transport/shm/ring.h"
#include "transport/transport.h"

// One direction between two processes of a host. Messages go through a ring. The socket beside it
// passes segments, wakes a sleeping reader, and tells it when the writer has died.
namespace bps {

class ShmWriter {
 public:
  // Throws Error if nobody listens at `address`.
  ShmWriter(const Pool& pool, const Identity& self, const std::string& address);

  void send(Message message);
  void flush();
  // Whether messages wait for the reader to make room.
  bool backlogged() const { return !backlog_.empty(); }

 private:
  bool try_write(const Message& message);
  bool share(const Pool::Location& location);

  const Pool& pool_;
  Fd socket_;
  Ring ring_;
  std::set<std::uint32_t> shared_segments_;
  std::deque<Message> backlog_;
  bool greeted_ = false;
  bool unpublished_ = false;
  bool must_wake_ = false;
  Identity self_;
};

class ShmReader {
 public:
  ShmReader(Fd socket, const Token& token) : socket_(std::move(socket)), token_(token) {}

  // Takes in what the socket holds. These two throw ProtocolError.
  void read_socket();
  bool deliver(Receiver& receiver);

  // Who the writer says it is, once it has.
  std::optional<PeerId> writer() const { return writer_; }
  bool closed() const { return closed_; }
  int socket() const { return socket_.get(); }
  Ring& ring() { return *ring_; }

 private:
  Buffer resolve(std::uint32_t segment, std::uint64_t offset, std::size_t size);

  Fd socket_;
  Token token_;
  std::optional<PeerId> writer_;
  std::unique_ptr<Ring> ring_;
  std::map<std::uint32_t, std::shared_ptr<Segment>> segments_;
  std::vector<std::byte> records_;  // a private copy, which the writer cannot change once checked
  bool closed_ = false;
};

}  // namespace bps
