#include "transport/ucx/ucx.h"

#include <exception>
#include <list>
#include <map>
#include <optional>
#include <tuple>
#include <vector>

#include "common/text.h"
#include "transport/ucx/registrations.h"
#include "transport/ucx/ucx_worker.h"
#include "wire/batch.h"

namespace bps {
namespace {

constexpr unsigned kFrameHandler = 1;
// Up to this size, copying a payload into a batch is cheaper than a frame of its own. So small
// pieces suit a fast link too: its window lets many be ready at once, and they share frames.
constexpr std::size_t kLargestBatched = std::size_t{64} << 10U;
constexpr std::size_t kLargestBatchedIfDirect = std::size_t{16} << 10U;
constexpr std::size_t kBatchBytes = std::size_t{258} << 10U;  // see the segment size in _ucx.py
constexpr Milliseconds kLingeringTime{200};  // short, since a frozen peer takes all of it
constexpr Milliseconds kClosingTime{1000};

// The header of an active message. With `header`, the data is that message's payload; with the
// prefix alone, it is a batch.
struct FrameHead {
  struct Prefix {
    Token token;
    PeerId sender;
    std::uint32_t sequence;
  } prefix;
  Header header;
};

class UcxTransport final : public Transport {
 public:
  UcxTransport(std::shared_ptr<Pool> pool, const std::string& library, Delivery delivery)
      : pool_(std::move(pool)),
        ucx_(UcxApi::load(library)),
        worker_(std::make_unique<UcxWorker>(ucx_, delivery == Delivery::kDirect)) {
    if (delivery == Delivery::kDirect) {
      registrations_ = std::make_unique<Registrations>(ucx_, worker_->context(), *pool_);
    }
    ucp_am_handler_param_t handler{};
    handler.field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_CB |
                         UCP_AM_HANDLER_PARAM_FIELD_ARG | UCP_AM_HANDLER_PARAM_FIELD_FLAGS;
    handler.id = kFrameHandler;
    handler.flags = UCP_AM_FLAG_WHOLE_MSG;
    handler.cb = on_frame;
    handler.arg = this;
    ucx_.check(ucx_.ucp_worker_set_am_recv_handler(worker_->get(), &handler), "receive messages");
  }

  ~UcxTransport() override {
    if (registrations_) {
      // A kernel would deliver the last frames, and then the link's end. A device does neither.
      const ucp_request_param_t plain{};
      void* request = ucx_.ucp_worker_flush_nbx(worker_->get(), &plain);
      if (UCS_PTR_IS_PTR(request)) closing_.push_back(request);
      settle(kLingeringTime);
    }
    for (auto& [peer, link] : links_) close(link);
    settle(kClosingTime);
    for (void* request : closing_) ucx_.ucp_request_free(request);
    if (has_half_made_link_) std::ignore = worker_.release();
    worker_.reset();  // before the frames and links that its callbacks point to
  }

  bool shares_memory() const override { return false; }
  int wake_fd() const override { return worker_->wake_fd(); }

  std::string address() const override { return worker_->address(); }

  void connect(const Identity& self, PeerId peer, const std::string& address) override {
    const ucp_address_t* remote = worker_->add_peer(address);
    self_ = self;
    Link& link = links_.try_emplace(peer, Link{.transport = this, .peer = peer}).first->second;
    ucp_ep_params_t params{};
    params.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                        UCP_EP_PARAM_FIELD_ERR_HANDLER;
    params.address = remote;
    // In any other mode a dead peer aborts or hangs this process.
    params.err_mode = UCP_ERR_HANDLING_MODE_PEER;
    params.err_handler.arg = &link;
    params.err_handler.cb = [](void* broken, ucp_ep_h, ucs_status_t status) {
      auto* link = static_cast<Link*>(broken);
      link->transport->note_broken(*link, status);
    };
    ucx_.check(ucx_.ucp_ep_create(worker_->get(), &params, &link.endpoint),
               "reach it (see DMLC_INTERFACE)");
  }

  void seal() override { worker_->seal(); }

  void disconnect(PeerId peer) override {
    if (Link* link = open_link(peer)) close(*link);
  }

  void send(PeerId to, Message message) override {
    Link* link = open_link(to);
    if (link == nullptr) return;
    message.header.payload_bytes = static_cast<std::uint32_t>(message.payload.size);
    const std::size_t size = batched_size(message.payload.size);
    const bool alone = message.payload.size > largest_batched();
    if (alone || link->waiting_bytes + size > kBatchBytes) send_waiting(*link);
    if (link->waiting.empty()) batching_.push_back(link);
    link->waiting.push_back(std::move(message));
    link->waiting_bytes += size;
    if (alone) send_waiting(*link);
  }

  void flush() override {
    for (Link* link : batching_) send_waiting(*link);
    batching_.clear();
  }

  void expect(const Buffer& tensor) override {
    if (registrations_ && tensor.size > largest_batched()) registrations_->expect(tensor);
  }

  bool poll(Receiver& receiver) override {
    receiver_ = &receiver;
    const bool active = progress() || !losses_.empty() || !fetched_.empty();
    deliver_fetched();
    receiver_ = nullptr;
    if (thrown_) std::rethrow_exception(std::exchange(thrown_, nullptr));
    for (const auto& [peer, reason] : std::exchange(losses_, {})) {
      if (open_link(peer) == nullptr) continue;
      disconnect(peer);
      receiver.on_loss(peer, reason);
    }
    return active;
  }

  Milliseconds prepare_to_sleep(bool /*expecting*/) override {
    if (!losses_.empty() || !fetched_.empty()) return Milliseconds::zero();
    const ucs_status_t status = ucx_.ucp_worker_arm(worker_->get());
    if (status == UCS_ERR_BUSY) return Milliseconds::zero();
    ucx_.check(status, "wait for events");
    return Milliseconds::max();
  }

 private:
  struct Link;

  // A frame whose data is being fetched, or that came after such a one.
  struct Arrival {
    Link* link;
    std::optional<Header> header;  // a batch has none
    Buffer data;
    bool is_on_its_way = false;  // then UCX writes to the data
  };

  struct Link {
    UcxTransport* transport;
    PeerId peer;
    ucp_ep_h endpoint = nullptr;
    std::vector<Message> waiting{};
    std::size_t waiting_bytes = 0;  // as a batch
    std::list<Arrival> arrivals{};
    std::uint32_t frames_sent = 0;
    std::uint32_t frames_received = 0;
    bool garbled = false;
    bool has_gap = false;  // a fetch has failed
  };

  // UCX reads the head and the data until the send completes.
  struct Frame {
    Link* link;
    FrameHead head;
    Buffer data;
    std::list<Frame>::iterator place{};
  };

  std::size_t largest_batched() const {
    return registrations_ ? kLargestBatchedIfDirect : kLargestBatched;
  }

  Link* open_link(PeerId peer) {
    const auto found = links_.find(peer);
    return found != links_.end() && found->second.endpoint != nullptr ? &found->second : nullptr;
  }

  bool progress() {
    const bool active = ucx_.ucp_worker_progress(worker_->get()) > 0;
    std::erase_if(closing_, [this](void* request) {
      if (ucx_.ucp_request_check_status(request) == UCS_INPROGRESS) return false;
      ucx_.ucp_request_free(request);
      return true;
    });
    return active;
  }

  void settle(Milliseconds patience) {
    const auto deadline = Clock::now() + patience;
    while ((!closing_.empty() || !frames_.empty() || fetches_ > 0) && Clock::now() < deadline)
      progress();
  }

  void close(Link& link) {
    link.waiting.clear();
    if (link.endpoint == nullptr) return;
    // Debian's UCX 1.13 aborts the process rather than undo an RDMA connection that got no answer.
    // So it is left as it is, and in the end its worker too. That only follows a failed start.
    if (registrations_ && link.frames_received == 0) {
      link.endpoint = nullptr;
      has_half_made_link_ = true;
      return;
    }
    ucp_request_param_t params{};
    params.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS;
    params.flags = UCP_EP_CLOSE_FLAG_FORCE;  // a polite close waits for a peer that may be frozen
    void* request = ucx_.ucp_ep_close_nbx(std::exchange(link.endpoint, nullptr), &params);
    if (UCS_PTR_IS_PTR(request)) closing_.push_back(request);
  }

  void note_broken(const Link& link, ucs_status_t status) {
    losses_.try_emplace(link.peer,
                        cat("its connection broke (", ucx_.ucs_status_string(status), ")"));
  }

  void send_waiting(Link& link) {
    if (link.waiting.empty()) return;
    // Emptied first: after an exception, the abort must not queue behind what caused it.
    sending_.clear();
    sending_.swap(link.waiting);
    const std::size_t batch_bytes = std::exchange(link.waiting_bytes, 0);
    const Message& first = sending_.front();
    const bool is_direct = registrations_ && first.payload.size > largest_batched();
    if (is_direct) {
      send_frame(link, &first.header, registered(first.payload), UCP_AM_SEND_FLAG_RNDV);
    } else if (sending_.size() == 1 && (!registrations_ || first.payload.empty())) {
      send_frame(link, &first.header, first.payload, UCP_AM_SEND_FLAG_EAGER);
    } else {
      Buffer batch =
          registrations_ ? registrations_->allocate(batch_bytes) : pool_->allocate(batch_bytes);
      for (std::byte* next = batch.data; const Message& message : sending_) {
        write_batched(message, next);
        next += batched_size(message.payload.size);
      }
      send_frame(link, nullptr, std::move(batch), UCP_AM_SEND_FLAG_EAGER);
    }
    sending_.clear();
  }

  Buffer registered(Buffer payload) {
    if (registrations_->admit(payload)) return payload;
    Buffer copy = registrations_->allocate(payload.size);
    std::memcpy(copy.data, payload.data, payload.size);
    return copy;
  }

  void send_frame(Link& link, const Header* header, Buffer data, std::uint32_t protocol) {
    const FrameHead head{{self_.token, self_.id, link.frames_sent++},
                         header != nullptr ? *header : Header{}};
    Frame& frame = frames_.emplace_front(Frame{&link, head, std::move(data)});
    frame.place = frames_.begin();

    ucp_request_param_t params{};
    params.op_attr_mask =
        UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA | UCP_OP_ATTR_FIELD_FLAGS;
    params.flags = protocol;
    params.user_data = &frame;
    params.cb.send = [](void* request, ucs_status_t status, void* sent) {
      auto* frame = static_cast<Frame*>(sent);
      UcxTransport* transport = frame->link->transport;
      transport->ucx_.ucp_request_free(request);
      transport->finish(*frame, status);
    };
    const std::size_t head_size = header != nullptr ? sizeof head : sizeof head.prefix;
    void* request = ucx_.ucp_am_send_nbx(link.endpoint, kFrameHandler, &frame.head, head_size,
                                         frame.data.data, frame.data.size, &params);
    if (!UCS_PTR_IS_PTR(request)) finish(frame, UCS_PTR_STATUS(request));
  }

  void finish(const Frame& frame, ucs_status_t status) {
    if (status != UCS_OK) note_broken(*frame.link, status);
    frames_.erase(frame.place);
  }

  static ucs_status_t on_frame(void* self, const void* head, std::size_t head_size, void* data,
                               std::size_t size, const ucp_am_recv_param_t* params) {
    auto& transport = *static_cast<UcxTransport*>(self);
    FrameHead::Prefix prefix{};
    if (head_size < sizeof prefix) return UCS_OK;
    std::memcpy(&prefix, head, sizeof prefix);
    Link* link = transport.open_link(prefix.sender);
    if (prefix.token != transport.self_.token || link == nullptr) return UCS_OK;
    ucs_status_t status = UCS_OK;
    transport.receive(*link, [&] {
      if (prefix.sequence != link->frames_received++) throw ProtocolError("frames out of order");
      const auto rest =
          std::span(static_cast<const std::byte*>(head), head_size).subspan(sizeof prefix);
      const auto header = rest.empty() ? std::nullopt : std::optional(read_header(rest));
      if (header && header->payload_bytes != size) throw ProtocolError("a truncated payload");
      const Buffer lent{static_cast<std::byte*>(data), size, nullptr};
      if ((params->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV) != 0) {
        if (!header || !transport.registrations_) throw ProtocolError("an unexpected rendezvous");
        transport.fetch(*link, *header, data);
        status = UCS_INPROGRESS;
      } else if (link->arrivals.empty()) {
        transport.deliver(*link, header, lent);
      } else {
        link->arrivals.push_back({link, header, size > 0 ? transport.pool_->copy(lent) : Buffer{}});
      }
    });
    return status;
  }

  // Catches everything, since no exception may cross UCX's frames.
  template <typename Action>
  void receive(Link& link, const Action& action) {
    if (link.garbled || link.endpoint == nullptr || receiver_ == nullptr || thrown_) return;
    try {
      action();
    } catch (const ProtocolError& error) {
      link.garbled = true;
      losses_.try_emplace(link.peer, cat("it sent ", error.what()));
    } catch (...) {
      thrown_ = std::current_exception();
    }
  }

  void fetch(Link& link, const Header& header, void* descriptor) {
    Buffer place = receiver_->landing_place(link.peer, header);
    if (place.size != header.payload_bytes || !place.owner || !registrations_->admit(place)) {
      place = registrations_->allocate(header.payload_bytes);
    }
    Arrival& arrival = link.arrivals.emplace_back(Arrival{&link, header, std::move(place), true});
    ++fetches_;
    ucp_request_param_t params{};
    params.op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA;
    params.user_data = &arrival;
    params.cb.recv_am = [](void* request, ucs_status_t status, std::size_t, void* fetched) {
      auto* arrival = static_cast<Arrival*>(fetched);
      UcxTransport* transport = arrival->link->transport;
      transport->ucx_.ucp_request_free(request);
      transport->finish(*arrival, status);
    };
    void* request = ucx_.ucp_am_recv_data_nbx(worker_->get(), descriptor, arrival.data.data,
                                              arrival.data.size, &params);
    if (!UCS_PTR_IS_PTR(request)) finish(arrival, UCS_PTR_STATUS(request));
  }

  void finish(Arrival& arrival, ucs_status_t status) {
    --fetches_;
    arrival.is_on_its_way = false;
    if (status != UCS_OK) {
      arrival.link->has_gap = true;
      arrival.header.reset();  // an empty batch now
      arrival.data.size = 0;
      note_broken(*arrival.link, status);
    }
    fetched_.push_back(arrival.link);
  }

  void deliver_fetched() {
    for (Link* link : std::exchange(fetched_, {})) {
      while (!link->arrivals.empty() && !link->arrivals.front().is_on_its_way) {
        Arrival arrival = std::move(link->arrivals.front());
        link->arrivals.pop_front();
        receive(*link, [&] { deliver(*link, arrival.header, std::move(arrival.data)); });
      }
    }
  }

  void deliver(const Link& link, const std::optional<Header>& header, Buffer data) {
    const auto pass_on = [&](Message&& message) {
      // After a gap, only the peer's reason for going is of use.
      if (link.has_gap && message.header.kind != Kind::kAbort) return;
      receiver_->on_message(link.peer, std::move(message));
    };
    if (header) return pass_on({*header, std::move(data)});
    for (std::span batch(data.data, data.size); !batch.empty();) pass_on(read_batched(batch));
  }

  std::shared_ptr<Pool> pool_;
  UcxApi ucx_;
  std::unique_ptr<UcxWorker> worker_;
  std::unique_ptr<Registrations> registrations_;  // only for direct delivery
  Identity self_;
  std::map<PeerId, Link> links_;
  std::vector<Link*> batching_;
  std::vector<Message> sending_;
  std::list<Frame> frames_;
  std::size_t fetches_ = 0;
  std::vector<Link*> fetched_;
  std::vector<void*> closing_;
  bool has_half_made_link_ = false;
  std::map<PeerId, std::string> losses_;
  Receiver* receiver_ = nullptr;  // during poll()
  std::exception_ptr thrown_;
};

}  // namespace

std::unique_ptr<Transport> make_ucx_transport(std::shared_ptr<Pool> pool,
                                              const std::string& library, Delivery delivery) {
  return std::make_unique<UcxTransport>(std::move(pool), library, delivery);
}

}  // namespace bps
