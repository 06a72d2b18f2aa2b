#include "sum/tables/table_service.h"

#include <cstring>

#include "sum/slot.h"

namespace bps {
namespace {

constexpr std::uint64_t kMaxCopyBytes = std::uint64_t{1} << 40U;

}  // namespace

void TableService::on_push(PeerId from, Message&& message) {
  const Header& header = message.header;
  const TableMessage asked = TableMessage::decode(message.payload.text(), header.piece_bytes);
  const Slot slot{header,
                  {{.takes_result = true,
                    .from = from,
                    .ticket = header.ticket,
                    .reply_to = message.reply_to}}};
  const Buffer result =
      message.reply_to.empty() ? mesh_.pool().allocate(header.piece_bytes) : message.reply_to;
  if (reinterpret_cast<std::uintptr_t>(result.data) % alignof(TableAnswer) != 0) {
    throw ProtocolError("a place for a table's answer that is not aligned");
  }
  const Buffer body = result.slice(sizeof(TableAnswer), result.size - sizeof(TableAnswer));
  TableAnswer answer;
  if (asked.request.action == TableAction::kRead) {
    read(from, asked.request, body);
  } else if (asked.request.action == TableAction::kWrite) {
    answer = write(from, asked);
  } else if (asked.request.action == TableAction::kSave) {
    answer.number = order_save(asked);
  } else {
    const bool is_brief = asked.request.action <= TableAction::kStage;
    answer = serve(from, asked, body, is_brief ? asked.body.size() + body.size : SIZE_MAX);
    // A worker that has left, or heard that this process has, may have other uses for its memory.
    if (!mesh_.is_open(from) || mesh_.is_closing()) return;
  }
  if (answer.outcome != TableOutcome::kDone) std::memset(body.data, 0, body.size);
  std::memcpy(result.data, &answer, sizeof answer);
  slot.answer(mesh_, result);
}

TableAnswer TableService::serve(PeerId from, const TableMessage& message, const Buffer& body,
                                std::size_t work) {
  const TableRequest& request = message.request;
  Buffer copy;
  if (request.action == TableAction::kInstall) {
    const auto written = copies_.extract({from, request.copy});
    if (!written || written.mapped().done != written.mapped().bytes.size) {
      throw ProtocolError("an installation of what was not written");
    }
    copy = written.mapped().bytes;
  }
  TableAnswer answer;
  mesh_.lock().on_bytes(work,
                        [&, store = store_] { answer = store->serve(message, body.data, copy); });
  if (request.action == TableAction::kSnapshot && !copy.empty() && mesh_.is_open(from)) {
    copies_[{from, request.copy}] = {std::move(copy)};
  }
  return answer;
}

void TableService::read(PeerId from, const TableRequest& request, const Buffer& body) {
  const auto found = copies_.find({from, request.copy});
  if (found == copies_.end()) throw ProtocolError("a reading of what was not copied");
  Copy& copy = found->second;
  if (request.offset > copy.bytes.size || body.size > copy.bytes.size - request.offset) {
    throw ProtocolError("a reading beyond the end of a copy");
  }
  std::memcpy(body.data, copy.bytes.data + request.offset, body.size);
  copy.done += body.size;
  if (copy.done >= copy.bytes.size) copies_.erase(found);
}

// The first part makes room for all. The rank sends the others only after its answer.
TableAnswer TableService::write(PeerId from, const TableMessage& message) {
  const TableRequest& request = message.request;
  TableAnswer answer;
  if (request.size > kMaxCopyBytes) throw ProtocolError("a copy that is larger than any bucket");
  if (request.offset == 0) {
    if (!store_->has_room_for(2 * request.size, answer)) return answer;
    copies_[{from, request.copy}] = {Buffer::of_size(request.size)};
  }
  const auto found = copies_.find({from, request.copy});
  if (found == copies_.end()) throw ProtocolError("a part of a copy that was not begun");
  Copy& copy = found->second;
  if (request.offset > copy.bytes.size || message.body.size() > copy.bytes.size - request.offset) {
    throw ProtocolError("a writing beyond the end of a copy");
  }
  copy.done += message.body.copy(reinterpret_cast<char*>(copy.bytes.data + request.offset),
                                 message.body.size());
  return answer;
}

std::size_t TableService::order_save(const TableMessage& message) {
  if (!message.body.empty()) {
    store_->orders().add(
        {store_, std::string(message.name), message.request.definition, std::string(message.body)});
  }
  return store_->orders().size();
}

void TableService::on_departure(PeerId peer) {
  std::erase_if(copies_, [peer](const auto& entry) { return entry.first.first == peer; });
}

void TableService::on_closed() {
  copies_.clear();
  store_.reset();
}

}  // namespace bps
