#pragma once

#include <cstdint>
#include <string_view>

namespace bps {

// Both hashes are part of the protocol, so they cannot be std::hash, which varies by library.

// The SplitMix64 finaliser.
constexpr std::uint64_t scramble(std::uint64_t value) {
  value = (value ^ (value >> 30U)) * 0xbf58476d1ce4e5b9ULL;
  value = (value ^ (value >> 27U)) * 0x94d049bb133111ebULL;
  return value ^ (value >> 31U);
}

// FNV-1a, scrambled so that names that differ in one digit land far apart.
constexpr std::uint64_t hash_text(std::string_view text, std::uint64_t seed = 0) {
  std::uint64_t hash = 0xcbf29ce484222325ULL ^ seed;
  for (const char letter : text) {
    hash = (hash ^ static_cast<unsigned char>(letter)) * 0x100000001b3ULL;
  }
  return scramble(hash);
}

}  // namespace bps
