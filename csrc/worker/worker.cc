#include "worker/worker.h"

#include <algorithm>
#include <cstring>

#include "common/text.h"
#include "wire/hash.h"

namespace bps {
namespace {

// Few steps run at once, and a failed one ends soon.
constexpr std::size_t kFailedStepsKept = 64;
// The home knows better who is late, so it gets this head start on a time-out.
constexpr std::chrono::seconds kHomeHeadStart{3};
constexpr std::chrono::microseconds kHelpingTime{200};
// Taking a flood of requests a few at a time finishes them while they are in the cache.
constexpr std::size_t kOpsPerTurn = 32;
constexpr std::size_t kCacheBytes = std::size_t{1} << 20U;

Status caused_by(const Request& request, const Status& cause) {
  return {cause.code, cat(request.title(), " failed: ", cause.message)};
}

struct Current {
  std::mutex mutex;
  std::shared_ptr<Worker> worker;
};

// Never destroyed: a forked child has no engine thread to join.
Current& current() {
  static auto* const instance = new Current;
  return *instance;
}

}  // namespace

std::shared_ptr<Worker> current_worker() {
  const std::scoped_lock lock(current().mutex);
  return current().worker;
}

void set_current_worker(std::shared_ptr<Worker> worker) {
  const std::scoped_lock lock(current().mutex);
  current().worker.swap(worker);
}

Worker::Worker(Transports transports, Membership membership, const Layout& layout)
    : Process(std::move(transports), std::move(membership)),
      placement_(layout.placement),
      tree_(layout.nodes, mesh_.self(), mesh_.membership().workers),
      sender_(mesh_, layout.window) {
  for (const Share& share : placement_.shares()) {
    if (share.shard >= mesh_.membership().peers.size()) {
      throw Error(Code::kInvalid, "a shard is not in the job");
    }
  }
  start();
}

void Worker::submit(std::vector<Request> requests, bool wake_engine) {
  if (is_inherited()) {
    throw Error(Code::kClosed,
                "a forked child cannot take part in its parent's job; communicate in the parent");
  }
  for (Request& request : requests) {
    if (request.objection.empty()) request.objection = request.fault(membership().workers);
  }
  const auto check_open = [&] {
    if (refusal_.ok() || requests.empty()) return;
    throw Error(refusal_.code, caused_by(requests.front(), refusal_).message);
  };
  for (Request& request : requests) {
    const bool is_root =
        request.collective == Collective::kBroadcast && request.root == mesh_.self();
    if (!is_root || request.output.empty() || !request.objection.empty()) continue;
    {
      const std::scoped_lock lock(mailbox_mutex_);
      check_open();  // after a failure, a peer may still be reading this memory
    }
    // A root takes no result, so it fills its own output, and sends from there.
    std::memmove(request.output.data, request.input, request.output.size);
    request.input = request.output.data;
  }
  {
    const std::scoped_lock lock(mailbox_mutex_);
    check_open();
    for (Request& request : requests) mailbox_.push_back(std::make_shared<Op>(std::move(request)));
    mail_ = true;
  }
  if (wake_engine) wake();
}

void Worker::submit_and_help(std::vector<Request> requests, const std::function<bool()>& finished) {
  std::size_t bytes = 0;
  for (const Request& request : requests) bytes += request.output.size;
  const bool helps = bytes <= kCacheBytes && !busy_ && !mail_;
  submit(std::move(requests), !helps);
  if (helps) help(finished, kHelpingTime);
}

void Worker::leave() {
  {
    const std::scoped_lock lock(mailbox_mutex_);
    if (refusal_.ok()) refusal_ = {Code::kClosed, "this rank has shut down"};
    mail_ = true;
  }
  wake();
}

bool Worker::work() {
  if (Process::work()) return true;
  if (mesh_.is_closing()) return false;
  bool active = mail_ && read_mail();
  active = sender_.pump() || active;
  if (leaving_ && !expecting()) {
    mesh_.close();
    return true;
  }
  return active;
}

bool Worker::has_work() const {
  const bool own = mail_ || sender_.ready() || (leaving_ && !expecting());
  return (own && !mesh_.is_closing()) || Process::has_work();
}

bool Worker::is_ahead() const { return sender_.shared_bytes() >= kCacheBytes && sender_.ready(); }

bool Worker::read_mail() {
  std::unique_lock lock(mailbox_mutex_);
  // Siblings stay together, since they must begin in one epoch.
  auto end = mailbox_.begin() + static_cast<std::ptrdiff_t>(std::min(mailbox_.size(), kOpsPerTurn));
  while (end != mailbox_.end() && (*end)->request.has_siblings) ++end;
  const std::vector ops(std::make_move_iterator(mailbox_.begin()), std::make_move_iterator(end));
  mailbox_.erase(mailbox_.begin(), end);
  mail_ = !mailbox_.empty();
  const bool leave = !refusal_.ok() && mailbox_.empty();
  lock.unlock();

  for (const auto& op : ops) {
    op->status = reason_to_refuse(*op);
    if (op->status.ok()) begin(op);
  }
  if (leave && !std::exchange(leaving_, true)) {
    mesh_.send_to_all({.header = {.kind = Kind::kLeaving}});
  }
  return true;
}

Status Worker::reason_to_refuse(const Op& op) const {
  // A rank closes only after all its ops have ended, so no new round can have it.
  if (peer_departed_) return left_behind(op);
  for (const auto& [step, cause] : failed_steps_) {
    if (step == op.request.step) return caused_by(op.request, cause);
  }
  return {};
}

void Worker::begin(const std::shared_ptr<Op>& op) {
  Request& request = op->request;
  op->status = {Code::kInternal, "dropped"};
  const std::uint64_t name = hash_text(request.name);
  const Key key{.epoch = epoch_, .name = name, .round = rounds_[name]++};
  if (request.step && ops_.contains({.epoch = epoch_, .name = name, .round = key.round - 1})) {
    request.objection =
        "two ops of this name run at once, in no defined order; give each its own name";
  }
  Descriptor descriptor = request.describe();
  if (request.step && !request.function.empty()) {
    // If a step fails outside the engine, some ranks may have begun an op that others never will.
    // This makes its pairing with the next step a mismatch.
    Runs& runs = runs_[request.function];
    if (std::exchange(runs.last_step, request.step) != request.step) ++runs.count;
    descriptor.action += cat(" in run ", runs.count, " of its function");
  }
  const bool copies = request.collective == Collective::kBroadcast;
  op->header = {.kind = Kind::kPush,
                .dtype = request.dtype,
                .reduction = copies ? Reduction::kCopy : Reduction::kSum,
                .key = key,
                .signature = hash_text(descriptor.action, hash_text(request.name, 1))};
  op->urgency = {request.priority, sequence_++};
  op->home = placement_.home(name);
  op->began = Clock::now();
  ops_.emplace(key, op);
  busy_.store(true, std::memory_order_relaxed);

  Header header{.kind = Kind::kDescribe, .key = key, .signature = op->header.signature};
  if (request.has_siblings) header.flags |= kNewEpoch;
  if (!request.objection.empty()) header.flags |= kObjection;
  mesh_.send(op->home, text_message(header, descriptor.encode()));
  if (request.objection.empty()) push_pieces(op);
}

void Worker::push_pieces(const std::shared_ptr<Op>& op) {
  const Request& request = op->request;
  const auto pieces = placement_.cut(op->header.key.name, request.output.size, tree_.turn());
  op->pieces.resize(pieces.size());
  op->undelivered = pieces.size();

  const bool copies = request.collective == Collective::kBroadcast;
  const bool gives = !copies || request.root == mesh_.self();
  const bool takes = !copies || !gives;
  const Buffer input{const_cast<std::byte*>(request.input), request.output.size, op};
  const Buffer output{request.output.data, request.output.size, op};
  // A dropped piece leaves the op waiting for the verdict that explains it.
  const auto on_answer = [this, raw = op.get()](bool delivered) {
    if (delivered && --raw->undelivered == 0) finish_if_complete(*raw);
  };

  Header header = op->header;
  const bool via_owner = tree_.has_node_level(header, op->averages());
  via_owner ? tree_.address_node(header, op->averages())
            : tree_.address_global(header, op->averages());
  for (const Piece& piece : pieces) {
    op->pieces[piece.number] = piece;
    header.piece = piece.number;
    header.piece_bytes = piece.bytes;
    sender_.enqueue(op->urgency,
                    {via_owner ? tree_.owner(header, piece) : piece.shard, header,
                     gives ? input.slice(piece.offset, piece.bytes) : Buffer{},
                     takes ? output.slice(piece.offset, piece.bytes) : Buffer{}, on_answer});
  }
}

void Worker::on_message(PeerId from, Message&& message) {
  const Header& header = message.header;
  if (header.kind == Kind::kResult) {
    sender_.on_result(from, message);
  } else if (header.kind == Kind::kVerdict) {
    on_verdict(from, message);
  } else if (header.kind == Kind::kPush && header.has(kNodeLevel)) {
    node_shard_.on_push(from, std::move(message));
  } else {
    if (header.kind == Kind::kCancel) node_shard_.cancel(from, header.key);
    service_.on_message(from, std::move(message));
  }
}

void Worker::on_verdict(PeerId from, const Message& message) {
  const auto entry = ops_.find(message.header.key);
  if (entry == ops_.end()) return;  // it ended with its epoch
  Op& op = *entry->second;
  if (from != op.home) throw ProtocolError("a verdict on a name that has another home");
  if (message.header.code == Code::kOk) {
    op.approved = true;
    finish_if_complete(op);
    return;
  }
  const Status verdict{message.header.code, std::string(message.payload.text())};
  if (message.header.has(kNewEpoch)) {
    begin_epoch(verdict);
  } else {
    fail(entry, verdict);
  }
}

void Worker::finish_if_complete(Op& op) {
  if (!op.approved || op.undelivered > 0) return;
  const auto entry = ops_.find(op.header.key);
  if (entry == ops_.end()) return;  // it has failed meanwhile
  op.status = {};
  speed_log_.add(op.request.output.size, Clock::now());
  busy_.store(ops_.size() > 1, std::memory_order_relaxed);
  ops_.erase(entry);
}

// The caller hears of it once the peers have let go of the op's buffers.
void Worker::fail(Ops::iterator entry, Status status) {
  const std::shared_ptr<Op> op = std::move(ops_.extract(entry).mapped());
  op->status = std::move(status);
  sender_.cancel(op->urgency, op->header.key, op->home);
}

// TensorFlow may never start the siblings of a failed op on some ranks, so the counts of their
// rounds would drift apart. Every rank gets this verdict, and starts counting afresh.
void Worker::begin_epoch(const Status& cause) {
  ++epoch_;
  rounds_.clear();
  runs_.clear();
  while (!ops_.empty()) {
    const std::optional<std::int64_t> step = ops_.begin()->second->request.step;
    if (step && (failed_steps_.empty() || failed_steps_.back().first != *step)) {
      failed_steps_.emplace_back(*step, cause);
    }
    fail(ops_.begin(), cause);
  }
  while (failed_steps_.size() > kFailedStepsKept) failed_steps_.pop_front();
}

Status Worker::left_behind(const Op& op) const {
  const auto is_other = [this](PeerId rank) { return rank != mesh_.self(); };
  return {Code::kPeerLost, service_.arbiter().blame_leavers(op.request.title(), is_other)};
}

void Worker::on_departure(PeerId peer) {
  peer_departed_ = true;
  service_.on_departure(peer);
  node_shard_.forget(peer);
  sender_.on_departure(peer);
  // Any other round that lacks it gets a verdict from its home.
  for (auto entry = ops_.begin(); entry != ops_.end();) {
    const auto current = entry++;
    const Op& op = *current->second;
    if (op.home == peer && !op.approved) fail(current, left_behind(op));
  }
}

void Worker::tick(Clock::time_point now) {
  service_.tick(now);
  const Milliseconds timeout = membership().timeout;
  for (const auto& [key, op] : ops_) {
    if (now - op->began < timeout + kHomeHeadStart) continue;
    const std::vector<PeerId> debtors = sender_.debtors(key);
    const PeerId late = op->approved && !debtors.empty() ? debtors.front() : op->home;
    mesh_.abort({Code::kTimeout,
                 cat(op->request.title(), " waited ", in_seconds(timeout), " for an answer from ",
                     mesh_.label(late), "; if the network is that slow, raise BYTEPS_TIMEOUT")});
    return;
  }
}

void Worker::on_closed(const Status& status) {
  std::unique_lock lock(mailbox_mutex_);
  if (!status.ok()) refusal_ = status;
  auto unfinished = std::exchange(mailbox_, {});
  lock.unlock();

  for (auto& [key, op] : std::exchange(ops_, {})) unfinished.push_back(std::move(op));
  for (const auto& op : unfinished) op->status = caused_by(op->request, status);
  sender_.clear();
  node_shard_.clear();
  service_.on_closed();
  unfinished.clear();
  Process::on_closed(status);
}

}  // namespace bps
