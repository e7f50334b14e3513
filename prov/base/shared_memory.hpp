// A named block of memory that one user's processes share, for as long as any has it open.
#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "base/descriptor.hpp"
#include "base/immovable.hpp"

namespace weft {

/// The kernel keeps its locks, so a process that dies leaves none held. What such a process leaves
/// behind counts as absent.
class SharedMemory : Immovable {
 public:
  /// Keeps other processes' writers out.
  class WriteLock : Immovable {
   public:
    /// Does nothing with null.
    explicit WriteLock(const SharedMemory* memory);
    ~WriteLock();

   private:
    const SharedMemory* memory_;
  };

  /// Opens the block, or creates it with `size` zero bytes. With a size of 0 it must exist.
  /// `name` may hold any characters.
  static Result<std::unique_ptr<SharedMemory>> open(std::string_view name, size_t size);
  ~SharedMemory();

  std::span<std::byte> bytes() const { return bytes_; }

 private:
  Result<bool> try_open(size_t size);
  bool has_other_users() const;

  std::string path_;
  Descriptor file_;
  std::span<std::byte> bytes_;
};

}  // namespace weft
