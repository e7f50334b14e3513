// Maps arenas, and allocates rings in this process's own.
#pragma once

#include <map>
#include <memory>

#include "base.hpp"
#include "layout.hpp"

namespace softnic {

struct Unmap {
  void operator()(Arena* arena) const;
};
using Mapping = std::unique_ptr<Arena, Unmap>;

/// Null if there is no room for it.
Mapping map_arena(const Descriptor& file);

/// In a forked child: puts private zeros in an arena's place, so that inherited objects are inert.
void blank(Arena* arena);

/// This process's arena. The file is anonymous, so it goes when its last user does.
class Heap {
 public:
  /// Zeroed pages, returned on destruction. Both happen under control().
  class Block {
   public:
    Block(Heap& heap, size_t size);
    Block(const Block&) = delete;
    ~Block();

    Offset offset() const { return offset_; }
    template <class T>
    T& as() const {
      return heap_.arena().at<T>(offset_);
    }

   private:
    Heap& heap_;
    size_t size_;
    Offset offset_ = 0;
  };

  Heap();

  Arena& arena() const { return *arena_; }
  Descriptor& file() { return file_; }

 private:
  Descriptor file_;
  Mapping arena_;
  std::map<size_t, size_t> free_;  // Sizes, by offset.
};

size_t round_to_pages(size_t size);

}  // namespace softnic
