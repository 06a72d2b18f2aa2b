#include "transport/tracer.h"

#include "common/text.h"
#include "transport/mesh.h"

namespace bps {
namespace {

constexpr PeerId kCollector = 0;
// A shard cannot tell a tensor's last piece. After this pause, further ones make a new span.
constexpr Milliseconds kEndOfSum{100};
// The calls of rounds that are not recorded are never taken.
constexpr std::size_t kMostCalls = std::size_t{1} << 16U;

std::int64_t stamp(Clock::time_point time) {
  return std::chrono::nanoseconds(time.time_since_epoch()).count();
}

}  // namespace

bool Tracer::is_collector() const { return mesh_.self() == kCollector; }

void Tracer::request(Rounds rounds) {
  const std::scoped_lock lock(request_mutex_);
  request_ = rounds;
  if (rounds.end > 0) ++starts_requested_;
  is_recording_ = rounds.end > 0;
  requested_ = true;
}

void Tracer::name_call(const std::string& name, std::string call) {
  const std::scoped_lock lock(request_mutex_);
  if (calls_.size() >= kMostCalls) calls_.clear();
  calls_.insert_or_assign(name, std::move(call));
}

std::string Tracer::take_call(const std::string& name) {
  const std::scoped_lock lock(request_mutex_);
  auto entry = calls_.extract(name);
  return entry ? std::move(entry.mapped()) : std::string();
}

bool Tracer::work() {
  if (!requested_) return false;
  {
    const std::scoped_lock lock(request_mutex_);
    requested_ = false;
    rounds_ = request_;
    recording_ = starts_requested_;
  }
  if (is_collector()) order();
  return true;
}

void Tracer::order() {
  const Header header{.kind = Kind::kTraceOrder,
                      .key = {.epoch = recording_, .name = rounds_.end, .round = rounds_.first},
                      .signature = static_cast<std::uint64_t>(stamp(Clock::now()))};
  for (PeerId peer = 0; peer < mesh_.membership().peers.size(); ++peer) {
    if (mesh_.is_open(peer)) {
      mesh_.send(peer, {.header = header});
    } else if (rounds_.end == 0) {
      collect(peer, "end\n");
    }
  }
}

// Repeats the order, which keeps the clocks matched.
void Tracer::tick() {
  if (is_collector() && rounds_.end > 0) order();
  write_sums(Clock::now() - kEndOfSum);
  send_lines();
}

void Tracer::on_message(PeerId from, const Message& message) {
  if ((message.header.kind == Kind::kTraceOrder ? from : mesh_.self()) != kCollector) {
    throw ProtocolError("a timeline message that is neither from nor for rank 0");
  }
  if (message.header.kind == Kind::kTraceOrder) {
    obey(message.header);
  } else {
    collect(from, std::string(message.payload.text()));
  }
}

void Tracer::obey(const Header& order) {
  const Rounds ordered{order.key.round, order.key.name};
  if (!is_collector() && order.key.epoch >= recording_) {
    rounds_ = ordered;
    is_recording_ = ordered.end > 0;
  }
  write(cat("clock ", order.signature, " ", stamp(Clock::now())));
  stopping_ = ordered.end == 0;
  if (stopping_) write_sums(Clock::time_point::max());
  finish_stopping();
  send_lines();
}

void Tracer::on_closing() {
  stopping_ = stopping_ || rounds_.end > 0;
  rounds_ = {};
  while (!ops_.empty()) write_op(Key(ops_.begin()->first), false);
  finish_stopping();
  write_sums(Clock::time_point::max());
  send_lines();
}

void Tracer::begin(const Key& key, std::string title, std::size_t bytes) {
  ops_.insert_or_assign(key, OpTimes{std::move(title), bytes, Clock::now()});
}

void Tracer::summed(const Key& key, Clock::time_point began, std::size_t bytes) {
  SumTimes& sum = sums_.try_emplace(key, SumTimes{began}).first->second;
  sum.ended = Clock::now();
  sum.busy += sum.ended - began;
  sum.bytes += bytes;
}

void Tracer::write_op(const Key& key, bool succeeded) {
  const OpTimes op = std::move(ops_.extract(key).mapped());
  write(cat("op ", key_text(key), " ", stamp(op.began), " ", stamp(op.approved), " ",
            stamp(op.first_push), " ", stamp(op.last_push), " ", stamp(Clock::now()), " ",
            int{succeeded}, " ", op.bytes, " ", op.latest, " ", op.title));
  finish_stopping();
}

void Tracer::write_sums(Clock::time_point ended_before) {
  std::erase_if(sums_, [&](const auto& entry) {
    const SumTimes& sum = entry.second;
    if (sum.ended >= ended_before) return false;
    write(cat("sum ", key_text(entry.first), " ", stamp(sum.began), " ", stamp(sum.ended), " ",
              std::chrono::nanoseconds(sum.busy).count(), " ", sum.bytes));
    return true;
  });
}

void Tracer::finish_stopping() {
  if (!stopping_ || !ops_.empty()) return;
  stopping_ = false;
  write_sums(Clock::time_point::max());
  write("end");
  send_lines();
}

void Tracer::write(const std::string& line) {
  if (lines_.size() + line.size() >= kMaxTextBytes) send_lines();
  lines_.append(line).push_back('\n');
}

void Tracer::send_lines() {
  if (lines_.empty()) return;
  if (is_collector()) {
    collect(kCollector, std::exchange(lines_, {}));
  } else {
    mesh_.send(kCollector, text_message({.kind = Kind::kTraceLines}, std::exchange(lines_, {})));
  }
}

void Tracer::collect(PeerId from, std::string lines) {
  if (recording_ == 0) return;  // nobody reads them
  if (has_lost_) lines.insert(0, "lost\n");
  has_lost_ = !batches_.put({from, stamp(Clock::now()), std::move(lines)});
}

}  // namespace bps
