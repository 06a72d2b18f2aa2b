#pragma once

#include "sum/tables/table_store.h"
#include "transport/mesh.h"

namespace bps {

// Answers the ranks' requests to the tables. It never holds one back: the ranks keep their pulls
// and pushes in order themselves. Only for whoever holds the engine's lock.
class TableService {
 public:
  TableService(Mesh& mesh, std::shared_ptr<TableStore> store)
      : mesh_(mesh), store_(std::move(store)) {}

  void on_push(PeerId from, Message&& message);
  void on_departure(PeerId peer);
  void on_closed();
  std::vector<TableFigures> figures() const {
    return store_ ? store_->figures() : std::vector<TableFigures>{};
  }

 private:
  // A bucket's copy that a rank is reading or writing.
  struct Copy {
    Buffer bytes;
    std::size_t done = 0;
  };

  TableAnswer serve(PeerId from, const TableMessage& message, const Buffer& body, std::size_t work);
  void read(PeerId from, const TableRequest& request, const Buffer& body);
  TableAnswer write(PeerId from, const TableMessage& message);
  std::size_t order_save(const TableMessage& message);

  Mesh& mesh_;
  std::shared_ptr<TableStore> store_;
  std::map<std::pair<PeerId, std::uint64_t>, Copy> copies_;
};

}  // namespace bps
