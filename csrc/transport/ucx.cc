#include "transport/ucx.h"

#include <exception>
#include <list>
#include <map>
#include <vector>

#include "common/text.h"
#include "transport/job_sockets.h"
#include "transport/ucx_api.h"
#include "wire/batch.h"

namespace bps {
namespace {

constexpr unsigned kFrameHandler = 1;
// Up to this size, copying a payload into a batch is cheaper than a frame of its own. So small
// pieces suit a fast link too: its window lets many be ready at once, and they share frames.
constexpr std::size_t kLargestBatched = std::size_t{64} << 10U;
constexpr std::size_t kBatchBytes = std::size_t{258} << 10U;  // see the segment size in _ucx.py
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
  UcxTransport(std::shared_ptr<Pool> pool, const std::string& library)
      : pool_(std::move(pool)), ucx_(UcxApi::load(library)) {
    const std::set<TcpAddress> earlier_listeners = tcp_listeners();
    ucp_params_t features{};
    features.field_mask = UCP_PARAM_FIELD_FEATURES;
    features.features = UCP_FEATURE_AM | UCP_FEATURE_WAKEUP;
    ucp_context_h context = nullptr;
    ucx_.check(ucx_.ucp_init_version(UcxApi::kMajor, UcxApi::kMinor, &features, nullptr, &context),
               "start (see DMLC_INTERFACE and any UCX_* variables)");
    context_.reset(context);

    ucp_worker_params_t threads{};
    threads.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE;
    threads.thread_mode = UCS_THREAD_MODE_SERIALIZED;
    ucp_worker_h worker = nullptr;
    ucx_.check(ucx_.ucp_worker_create(context, &threads, &worker), "create a worker");
    worker_.reset(worker);
    ucx_.check(ucx_.ucp_worker_get_efd(worker, &wake_fd_), "wait for events");

    ucp_am_handler_param_t handler{};
    handler.field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_CB |
                         UCP_AM_HANDLER_PARAM_FIELD_ARG | UCP_AM_HANDLER_PARAM_FIELD_FLAGS;
    handler.id = kFrameHandler;
    handler.flags = UCP_AM_FLAG_WHOLE_MSG;
    handler.cb = on_frame;
    handler.arg = this;
    ucx_.check(ucx_.ucp_worker_set_am_recv_handler(worker, &handler), "receive messages");
    find_listeners(earlier_listeners);
  }

  ~UcxTransport() override {
    for (auto& [peer, link] : links_) close(link);
    const auto deadline = Clock::now() + kClosingTime;
    while ((!closing_.empty() || !frames_.empty()) && Clock::now() < deadline) progress();
    for (void* request : closing_) ucx_.ucp_request_free(request);
    worker_.reset();  // before the frames and links that its callbacks point to
  }

  bool shares_memory() const override { return false; }
  int wake_fd() const override { return wake_fd_; }

  // The number of TCP listeners, their addresses, and then UCX's own opaque address.
  std::string address() const override {
    std::string address(1, static_cast<char>(listeners_.size()));
    for (const TcpAddress& listener : listeners_) {
      address.append(reinterpret_cast<const char*>(&listener), sizeof listener);
    }
    return address + worker_address();
  }

  void connect(const Identity& self, PeerId peer, const std::string& address) override {
    const std::size_t listeners = static_cast<unsigned char>(address[0]);
    const std::size_t opaque = 1 + listeners * sizeof(TcpAddress);
    if (address.size() <= opaque) throw Error(Code::kInvalid, "it has no UCX address");
    for (std::size_t offset = 1; offset < opaque; offset += sizeof(TcpAddress)) {
      TcpAddress listener = 0;
      std::memcpy(&listener, &address[offset], sizeof listener);
      sockets_.add_peer(listener);
    }
    self_ = self;
    Link& link = links_.try_emplace(peer, Link{.transport = this, .peer = peer}).first->second;
    ucp_ep_params_t params{};
    params.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                        UCP_EP_PARAM_FIELD_ERR_HANDLER;
    params.address = reinterpret_cast<const ucp_address_t*>(&address[opaque]);
    // In any other mode a dead peer aborts or hangs this process.
    params.err_mode = UCP_ERR_HANDLING_MODE_PEER;
    params.err_handler.arg = &link;
    params.err_handler.cb = [](void* broken, ucp_ep_h, ucs_status_t status) {
      auto* link = static_cast<Link*>(broken);
      link->transport->note_broken(*link, status);
    };
    ucx_.check(ucx_.ucp_ep_create(worker_.get(), &params, &link.endpoint),
               "reach it (see DMLC_INTERFACE)");
  }

  void seal() override {
    sockets_.close_on_exec();
    // With several devices, a peer that was heard on one may still be connecting to another.
    if (listeners_.size() == 1) sockets_.ignore_newcomers();
  }

  void disconnect(PeerId peer) override {
    if (Link* link = open_link(peer)) close(*link);
  }

  void send(PeerId to, Message message) override {
    Link* link = open_link(to);
    if (link == nullptr) return;
    message.header.payload_bytes = static_cast<std::uint32_t>(message.payload.size);
    const std::size_t size = batched_size(message.payload.size);
    const bool alone = message.payload.size > kLargestBatched;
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

  bool poll(Receiver& receiver) override {
    receiver_ = &receiver;
    const bool active = progress() || !losses_.empty();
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
    if (!losses_.empty()) return Milliseconds::zero();
    const ucs_status_t status = ucx_.ucp_worker_arm(worker_.get());
    if (status == UCS_ERR_BUSY) return Milliseconds::zero();
    ucx_.check(status, "wait for events");
    return Milliseconds::max();
  }

 private:
  struct Link {
    UcxTransport* transport;
    PeerId peer;
    ucp_ep_h endpoint = nullptr;
    std::vector<Message> waiting{};
    std::size_t waiting_bytes = 0;  // as a batch
    std::uint32_t frames_sent = 0;
    std::uint32_t frames_received = 0;
    bool garbled = false;
  };

  // UCX reads the head and the data until the send completes.
  struct Frame {
    Link* link;
    FrameHead head;
    Buffer data;
    std::list<Frame>::iterator place{};
  };

  std::string worker_address() const {
    ucp_address_t* raw = nullptr;
    std::size_t size = 0;
    ucx_.check(ucx_.ucp_worker_get_address(worker_.get(), &raw, &size), "tell its address");
    std::string address(reinterpret_cast<const char*>(raw), size);
    ucx_.ucp_worker_release_address(worker_.get(), raw);
    return address;
  }

  // Another thread may have opened one meanwhile, but UCX's ports are also in its address.
  void find_listeners(const std::set<TcpAddress>& earlier) {
    const std::string opaque = worker_address();
    for (const TcpAddress listener : tcp_listeners()) {
      const std::string port{static_cast<char>(listener >> 8U), static_cast<char>(listener)};
      if (earlier.contains(listener) || opaque.find(port) == std::string::npos) continue;
      listeners_.push_back(listener);
      sockets_.add_listener(listener);
    }
  }

  Link* open_link(PeerId peer) {
    const auto found = links_.find(peer);
    return found != links_.end() && found->second.endpoint != nullptr ? &found->second : nullptr;
  }

  bool progress() {
    const bool active = ucx_.ucp_worker_progress(worker_.get()) > 0;
    std::erase_if(closing_, [this](void* request) {
      if (ucx_.ucp_request_check_status(request) == UCS_INPROGRESS) return false;
      ucx_.ucp_request_free(request);
      return true;
    });
    return active;
  }

  void close(Link& link) {
    link.waiting.clear();
    if (link.endpoint == nullptr) return;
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
    if (link.waiting.size() == 1) {
      send_frame(link, &link.waiting[0].header, std::move(link.waiting[0].payload));
    } else if (!link.waiting.empty()) {
      Buffer batch = pool_->allocate(link.waiting_bytes);
      for (std::byte* next = batch.data; const Message& message : link.waiting) {
        write_batched(message, next);
        next += batched_size(message.payload.size);
      }
      send_frame(link, nullptr, std::move(batch));
    }
    link.waiting.clear();
    link.waiting_bytes = 0;
  }

  void send_frame(Link& link, const Header* header, Buffer data) {
    const FrameHead head{{self_.token, self_.id, link.frames_sent++},
                         header != nullptr ? *header : Header{}};
    Frame& frame = frames_.emplace_front(Frame{&link, head, std::move(data)});
    frame.place = frames_.begin();

    ucp_request_param_t params{};
    params.op_attr_mask =
        UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA | UCP_OP_ATTR_FIELD_FLAGS;
    // A shard never refuses a piece, so a rendezvous would only add a round trip.
    params.flags = UCP_AM_SEND_FLAG_EAGER;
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
    if (head_size < sizeof prefix || (params->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV) != 0) {
      return UCS_OK;
    }
    std::memcpy(&prefix, head, sizeof prefix);
    Link* link = transport.open_link(prefix.sender);
    if (prefix.token != transport.self_.token || link == nullptr || link->garbled ||
        transport.receiver_ == nullptr || transport.thrown_) {
      return UCS_OK;
    }
    // No exception may cross UCX's frames.
    try {
      if (prefix.sequence != link->frames_received++) throw ProtocolError("frames out of order");
      const std::span header(static_cast<const std::byte*>(head), head_size);
      transport.deliver(link->peer, header.subspan(sizeof prefix),
                        {static_cast<std::byte*>(data), size});
    } catch (const ProtocolError& error) {
      link->garbled = true;
      transport.losses_.try_emplace(link->peer, cat("it sent ", error.what()));
    } catch (...) {
      transport.thrown_ = std::current_exception();
    }
    return UCS_OK;
  }

  void deliver(PeerId from, std::span<const std::byte> header, std::span<std::byte> data) {
    if (header.empty()) {
      while (!data.empty()) receiver_->on_message(from, read_batched(data));
      return;
    }
    Message message{.header = read_header(header), .payload = {data.data(), data.size(), nullptr}};
    if (message.header.payload_bytes != data.size()) throw ProtocolError("a truncated payload");
    receiver_->on_message(from, std::move(message));
  }

  std::shared_ptr<Pool> pool_;
  UcxApi ucx_;
  JobSockets sockets_;
  std::vector<TcpAddress> listeners_;
  std::unique_ptr<ucp_context, void (*)(ucp_context_h)> context_{nullptr, ucx_.ucp_cleanup};
  std::unique_ptr<ucp_worker, void (*)(ucp_worker_h)> worker_{nullptr, ucx_.ucp_worker_destroy};
  int wake_fd_ = -1;
  Identity self_;
  std::map<PeerId, Link> links_;
  std::vector<Link*> batching_;
  std::list<Frame> frames_;
  std::vector<void*> closing_;
  std::map<PeerId, std::string> losses_;
  Receiver* receiver_ = nullptr;  // during poll()
  std::exception_ptr thrown_;
};

}  // namespace

std::unique_ptr<Transport> make_ucx_transport(std::shared_ptr<Pool> pool,
                                              const std::string& library) {
  return std::make_unique<UcxTransport>(std::move(pool), library);
}

}  // namespace bps
