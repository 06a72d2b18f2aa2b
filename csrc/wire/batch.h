#pragma once

#include <cstring>
#include <span>

#include "wire/message.h"

// A batch is messages laid end to end: a header, its payload, and padding to 16 bytes.
namespace bps {

constexpr std::size_t batched_size(std::size_t payload_bytes) {
  return sizeof(Header) + round_up(payload_bytes, 16);
}

// Writes batched_size(message.payload.size) bytes.
inline void write_batched(const Message& message, std::byte* to) {
  const std::size_t size = message.payload.size;
  std::memcpy(to, &message.header, sizeof(Header));
  if (size > 0) std::memcpy(to + sizeof(Header), message.payload.data, size);
  std::memset(to + sizeof(Header) + size, 0, batched_size(size) - sizeof(Header) - size);
}

// Takes the first message off `batch`. Its payload points into the batch.
inline Message read_batched(std::span<std::byte>& batch) {
  const Header header = read_header(batch);
  const std::size_t size = batched_size(header.payload_bytes);
  if (size > batch.size()) throw ProtocolError("a truncated payload");
  Message message{.header = header,
                  .payload = {batch.data() + sizeof(Header), header.payload_bytes, nullptr}};
  batch = batch.subspan(size);
  return message;
}

}  // namespace bps
