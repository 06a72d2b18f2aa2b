#include "transport/memory/child_watch.h"

#include <fcntl.h>
#include <sys/mman.h>

namespace bps {

ChildWatch::ChildWatch()
    : file_(memfd_create("byteps_like child", MFD_CLOEXEC | MFD_ALLOW_SEALING)),
      mapping_(mmap(nullptr, 1, PROT_READ | PROT_WRITE, MAP_SHARED, file_.get(), 0)) {
  // This process has the mapping now, so a file that can be sealed would tell nothing.
  if (is_gone()) file_ = {};
}

void ChildWatch::after_fork() {
  if (mapping_ != MAP_FAILED) munmap(std::exchange(mapping_, MAP_FAILED), 1);
}

bool ChildWatch::is_gone() const {
  return file_ && fcntl(file_.get(), F_ADD_SEALS, F_SEAL_WRITE) == 0;
}

}  // namespace bps
