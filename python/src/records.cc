#include <nanobind/stl/string.h>

#include "allocator_arguments.h"
#include "cache.h"
#include "stores.h"

namespace kvcache::python {

RecordOrigin OriginOf(const nb::tuple& origin) {
  return {Cast<std::string>("model", origin[0], "a str"), Cast<int>("rank", origin[1], "an int"),
          Cast<int>("ranks", origin[2], "an int")};
}

void BindRecords(nb::module_& module) {
  module.attr("RECORD_HEADER_BYTES") = kRecordHeaderBytes;
  module.def("parse_record", [](const nb::bytes& record) {
    const RecordHeader header =
        Check(ParseRecord({static_cast<const uint8_t*>(record.data()), record.size()}));
    return nb::make_tuple(static_cast<int>(header.entry.kind), BytesOf(header.entry.key),
                          header.rank, header.ranks, header.fingerprint,
                          nb::bytes(header.model.data(), header.model.size()),
                          header.payload_bytes);
  });
  module.def(
      "export_records",
      [](nb::handle cache, const nb::tuple& origin, nb::handle entries, nb::handle out,
         uintptr_t stream) {
        Check(ExportRecords(CacheOf(cache), OriginOf(origin), EntriesOf(entries),
                            Arrays().Out("out", out), StreamOf(stream)));
      },
      nb::arg(), nb::arg(), nb::arg().none(), nb::arg().none(), nb::arg());
  module.def(
      "import_records",
      [](nb::handle cache, const nb::tuple& origin, nb::handle entries, nb::handle records,
         uintptr_t stream) {
        Check(ImportRecords(CacheOf(cache), OriginOf(origin), EntriesOf(entries),
                            Arrays().In("records", records), StreamOf(stream)));
      },
      nb::arg(), nb::arg(), nb::arg().none(), nb::arg().none(), nb::arg());
}

}  // namespace kvcache::python
