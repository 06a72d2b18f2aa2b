#include "transport/memory/segment.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include "common/buffer.h"

namespace bps {
namespace {

std::byte* map_shared(const Fd& fd, std::size_t size) {
  void* data = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd.get(), 0);
  if (data == MAP_FAILED) throw_errno("map shared memory");
  return static_cast<std::byte*>(data);
}

}  // namespace

Segment::Segment(std::size_t size)
    : fd_(Fd::checked(memfd_create("byteps_like", MFD_CLOEXEC | MFD_ALLOW_SEALING),
                      "create shared memory")),
      size_(size) {
  if (ftruncate(fd_.get(), static_cast<off_t>(size)) != 0) throw_errno("size shared memory");
  if (fcntl(fd_.get(), F_ADD_SEALS, F_SEAL_SHRINK) != 0) throw_errno("seal shared memory");
  data_ = map_shared(fd_, size_);
}

Segment::Segment(const Fd& received) {
  // Guards against a file that shrinks, since touching its mapping would be a SIGBUS.
  const int seals = fcntl(received.get(), F_GET_SEALS);
  struct stat file{};
  if (seals < 0 || (seals & F_SEAL_SHRINK) == 0 || fstat(received.get(), &file) != 0) {
    throw ProtocolError("a segment that is not sealed shared memory");
  }
  const bool writable = (fcntl(received.get(), F_GETFL) & O_ACCMODE) == O_RDWR;
  if ((seals & (F_SEAL_WRITE | F_SEAL_FUTURE_WRITE)) != 0 || !writable || file.st_size <= 0) {
    throw ProtocolError("a segment that cannot be written");
  }
  size_ = static_cast<std::size_t>(file.st_size);
  data_ = map_shared(received, size_);
}

Segment::~Segment() { munmap(data_, size_); }

void Segment::discard(std::size_t begin, std::size_t end) const {
  begin = round_up(begin, page_size());
  end -= end % page_size();
  if (begin < end) madvise(data_ + begin, end - begin, MADV_REMOVE);
}

}  // namespace bps
