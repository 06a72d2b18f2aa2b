#pragma once

#include <cstring>
#include <string>
#include <string_view>
#include <vector>

#include "common/status.h"

// Writes and reads the fields of a payload, as they lie in memory. Reading throws ProtocolError.
namespace bps::fields {

template <typename T>
void append(std::string& bytes, const T* values, std::size_t count) {
  if (count > 0) bytes.append(reinterpret_cast<const char*>(values), count * sizeof(T));
}

inline std::string_view take(std::string_view& bytes, std::size_t size) {
  if (size > bytes.size()) throw ProtocolError("a truncated payload");
  const std::string_view taken = bytes.substr(0, size);
  bytes.remove_prefix(size);
  return taken;
}

template <typename T>
std::vector<T> values_of(std::string_view bytes) {
  if (bytes.size() % sizeof(T) != 0) throw ProtocolError("a list that ends inside a number");
  std::vector<T> values(bytes.size() / sizeof(T));
  if (!bytes.empty()) std::memcpy(values.data(), bytes.data(), bytes.size());
  return values;
}

template <typename T>
T take_value(std::string_view& bytes) {
  T value{};
  take(bytes, sizeof value).copy(reinterpret_cast<char*>(&value), sizeof value);
  return value;
}

}  // namespace bps::fields
