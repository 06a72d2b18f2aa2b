#pragma once

#include <deque>
#include <unordered_map>

#include "sum/service.h"
#include "transport/process.h"
#include "worker/relay.h"
#include "worker/speed_log.h"

namespace bps {

struct Layout {
  std::vector<std::vector<PeerId>> nodes;
  Placement placement;
  WindowLimits window;
};

// A rank's engine. The public functions may be called from any thread.
class Worker final : public Process {
 public:
  Worker(Transports transports, Membership membership, const Layout& layout);
  ~Worker() override { stop(); }

  // Starts all the requests in one epoch, without blocking. One with a fault still uses up its
  // round, and fails it on every rank. If the job is over this throws Error, and calls no `done`.
  // A caller that goes straight on to wait() need not wake the engine.
  void submit(std::vector<Request> requests, bool wake_engine = true);

  // As submit(), for a caller that may not wait. If the engine has nothing else to do, the caller
  // does its work for a moment, or until `finished`: waking it takes longer than a small exchange.
  void submit_and_help(std::vector<Request> requests, const std::function<bool()>& finished);

  // Takes no more requests, serves the rounds it has contributed to, and closes.
  void leave();

  SpeedLog& speed_log() { return speed_log_; }

 private:
  // Mesh::Handler and Loop::Work, and so called only by whoever has the loop's turn.
  void on_message(PeerId from, Message&& message) override;
  void on_departure(PeerId peer) override;
  void on_closed(const Status& status) override;
  bool work() override;
  void tick(Clock::time_point now) override;
  bool has_work() const override;
  bool expecting() const override { return !ops_.empty() || !sender_.idle(); }

  bool is_ahead() const override;

  bool read_mail();
  Status reason_to_refuse(const Op& op) const;
  void begin(const std::shared_ptr<Op>& op);
  void push_pieces(const std::shared_ptr<Op>& op);
  void on_verdict(PeerId from, const Message& message);
  void finish_if_complete(Op& op);
  void fail(Ops::iterator entry, Status status);
  void begin_epoch(const Status& cause);
  Status left_behind(const Op& op) const;

  const Placement placement_;
  const Tree tree_;
  Ops ops_;
  Service service_{mesh_};
  Sender sender_;
  Relay relay_{mesh_, sender_, tree_, ops_};
  Shard node_shard_{mesh_, relay_};
  SpeedLog speed_log_;

  struct Runs {
    std::optional<std::int64_t> last_step;
    std::uint64_t count = 0;
  };

  std::uint32_t epoch_ = 0;
  std::unordered_map<std::string, Runs> runs_;               // by function
  std::unordered_map<std::uint64_t, std::uint64_t> rounds_;  // by name
  std::deque<std::pair<std::int64_t, Status>> failed_steps_;
  std::uint64_t sequence_ = 0;
  bool leaving_ = false;
  bool peer_departed_ = false;

  std::mutex mailbox_mutex_;  // guards the next two
  std::deque<std::shared_ptr<Op>> mailbox_;
  Status refusal_;  // not ok once no more requests are taken
  std::atomic<bool> mail_ = false;
  std::atomic<bool> busy_ = false;  // a hint
};

// The worker that this process's framework ops use: none before init() and after shutdown().
std::shared_ptr<Worker> current_worker();
void set_current_worker(std::shared_ptr<Worker> worker);

}  // namespace bps
