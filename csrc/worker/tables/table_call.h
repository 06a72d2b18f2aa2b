#pragma once

#include "worker/tables/distinct_ids.h"
#include "worker/worker.h"

namespace bps {

// A rank's requests to the shards of one table, which leave together and end as one. It copies what
// it is given, so it borrows nothing. One thread adds the requests and submits them.
class TableCall {
 public:
  // For each bucket, the shard to ask.
  using Shards = std::span<const PeerId, kBuckets>;

  // Enough to make a message's cost small, and few enough to spread over lanes and threads.
  static constexpr std::size_t kMessageBytes = std::size_t{256} << 10U;

  TableCall(Worker& worker, std::string name) : worker_(worker), name_(std::move(name)) {}

  // The answer's body has `answer_bytes`.
  void add(PeerId shard, const TableRequest& request, std::span<const std::byte> body,
           std::size_t answer_bytes);
  // Asks for each distinct id's values once. Only one pull can be added.
  void add_pull(const TableDefinition& table, std::span<const std::int64_t> ids, Shards shards);
  // Sends each distinct id once to each of its replicas, with the sum of its rows, each times
  // `factor`. Returns how many ids that is.
  std::size_t add_rows(const TableRequest& stage, std::span<const std::int64_t> ids,
                       const float* rows, float factor, std::span<const Shards> replicas);

  // Throws as Worker::submit() does.
  void submit(bool wake_engine);
  // It is set to the first failure, if there is one.
  Event& ended() { return ending_->event; }
  // Calls that once it has ended, on any thread. It must not block, and replaces an earlier one.
  void when_ended(std::function<void()> report);

  // The rest is only for a call that has ended well.
  struct Part {
    PeerId shard;
    Buffer result;
    std::vector<std::uint32_t> numbers;  // in a pull, of its distinct ids

    TableAnswer answer() const;
    Buffer body() const {
      return result.slice(sizeof(TableAnswer), result.size - sizeof(TableAnswer));
    }
  };
  const std::vector<Part>& parts() const { return parts_; }
  // Writes a row for each id that was given to the pull.
  void write_pulled(float* rows) const;

 private:
  struct Ending {
    void count(const Status& status);

    Event event;
    std::mutex mutex;  // guards the rest, and the setting of the event
    std::size_t pending = 0;
    Status failure;
    std::function<void()> report;
  };

  // Returns where the request's body goes.
  std::byte* begin(PeerId shard, const TableRequest& request, std::size_t body_bytes,
                   std::size_t answer_bytes);

  Worker& worker_;
  const std::string name_;
  std::vector<Request> requests_;
  std::vector<Part> parts_;
  std::optional<DistinctIds> pulled_;
  std::size_t dim_ = 0;
  std::shared_ptr<Ending> ending_ = std::make_shared<Ending>();
};

}  // namespace bps
