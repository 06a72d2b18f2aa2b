#pragma once

#include "sum/arbiter.h"
#include "sum/shard.h"

namespace bps {

// What a process does for the workers: a global shard, and the home of some names. A server is
// little else, and every worker has one too.
class Service {
 public:
  explicit Service(Mesh& mesh)
      : mesh_(mesh), reducer_(mesh), shard_(mesh, reducer_), arbiter_(mesh) {}

  void on_message(PeerId from, Message&& message) {
    if (from >= mesh_.membership().workers) throw ProtocolError("a request, and is no worker");
    switch (message.header.kind) {
      case Kind::kPush: return shard_.on_push(from, std::move(message));
      case Kind::kDescribe: return arbiter_.on_describe(from, message);
      case Kind::kJoin: return arbiter_.on_join(from, message.header.key);
      case Kind::kLeaving: return arbiter_.on_leaving(from);
      case Kind::kCancel:
        arbiter_.cancel(from, message.header.key);
        return shard_.cancel(from, message.header.key);
      default: throw ProtocolError("an answer to nothing");
    }
  }

  void on_departure(PeerId peer) { shard_.forget(peer); }
  void on_closed() { shard_.clear(); }
  // `bytes` is what counts as the process's throughput.
  void tick(Clock::time_point now, std::uint64_t bytes) {
    arbiter_.tick(now);
    gauges_.show({now, bytes, arbiter_.take_lateness(), arbiter_.oldest_rounds(now)});
  }
  Gauges& gauges() { return gauges_; }
  const Arbiter& arbiter() const { return arbiter_; }

 private:
  Mesh& mesh_;
  FinalReducer reducer_;
  Shard shard_;
  Arbiter arbiter_;
  Gauges gauges_;
};

}  // namespace bps
