#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <utility>

namespace bps {

// What TensorFlow requires of a tensor's memory.
inline constexpr std::size_t kBufferAlignment = 64;

// A range of bytes and whatever keeps it alive. One without an owner is valid only during the
// call that received it.
struct Buffer {
  std::byte* data = nullptr;
  std::size_t size = 0;
  std::shared_ptr<void> owner;

  static Buffer of_text(std::string text) {
    auto held = std::make_shared<std::string>(std::move(text));
    return {reinterpret_cast<std::byte*>(held->data()), held->size(), held};
  }

  // Ordinary memory, aligned and not initialised.
  static Buffer of_size(std::size_t size) {
    std::shared_ptr<std::byte[]> held(new std::byte[size + kBufferAlignment]);
    const std::size_t excess = reinterpret_cast<std::uintptr_t>(held.get()) % kBufferAlignment;
    std::byte* const data = held.get() + (kBufferAlignment - excess);
    return {data, size, std::move(held)};
  }

  bool empty() const { return size == 0; }
  Buffer slice(std::size_t offset, std::size_t bytes) const {
    return {data + offset, bytes, owner};
  }
  std::string_view text() const { return {reinterpret_cast<const char*>(data), size}; }
};

constexpr std::size_t divide_up(std::size_t value, std::size_t unit) {
  return (value + unit - 1) / unit;
}

constexpr std::size_t round_up(std::size_t value, std::size_t unit) {
  return divide_up(value, unit) * unit;
}

}  // namespace bps
