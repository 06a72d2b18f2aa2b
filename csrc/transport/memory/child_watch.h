#pragma once

#include "common/fd.h"

namespace bps {

// Tells a parent when no process has the memory of one fork any more: when the child, and every
// process that the child has forked in turn, has ended or begun another program.
//
// The child inherits a writable mapping of an empty file, and Linux refuses to seal that file while
// such a mapping exists. Unlike a pipe, this also works for a child that closes its descriptors.
class ChildWatch {
 public:
  // Just before the fork.
  ChildWatch();

  // In the parent, once the fork is over.
  void after_fork();
  // Always false if the system has refused the file or the mapping.
  bool is_gone() const;

 private:
  Fd file_;
  void* mapping_ = nullptr;
};

}  // namespace bps
