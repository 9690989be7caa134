#include "allocator_arguments.h"
#include "cache.h"
#include "stores.h"

namespace kvcache::python {

RecordOrigin OriginOf(nb::handle origin) {
  return {Field<std::string>(origin, "model"), Field<int>(origin, "rank"),
          Field<int>(origin, "ranks")};
}

void BindRecords(nb::module_& module) {
  module.attr("RECORD_HEADER_BYTES") = kRecordHeaderBytes;
  Define(
      module, "parse_record", +[](Arg<nb::bytes, "record"> given) {
        const nb::bytes record = *given;
        const RecordHeader header =
            Check(ParseRecord({static_cast<const uint8_t*>(record.data()), record.size()}));
        return Fields("entry"_a = FieldsOf(header.entry), "rank"_a = header.rank,
                      "ranks"_a = header.ranks, "fingerprint"_a = header.fingerprint,
                      "model"_a = nb::bytes(header.model.data(), header.model.size()),
                      "payload_bytes"_a = header.payload_bytes);
      });
  Define(
      module, "export_records",
      +[](Object<"cache"> cache, Object<"origin"> origin, Object<"entries"> entries,
          Object<"out"> out, StreamArg stream) {
        Check(Renamed(ExportRecords(CacheOf(*cache), OriginOf(*origin), EntriesOf(*entries),
                                    Arrays().Out("out", *out), StreamOf(stream)),
                      "records", "out"));
      });
  Define(
      module, "import_records",
      +[](Object<"cache"> cache, Object<"origin"> origin, Object<"entries"> entries,
          Object<"records"> records, StreamArg stream) {
        Check(ImportRecords(CacheOf(*cache), OriginOf(*origin), EntriesOf(*entries),
                            Arrays().In("records", *records), StreamOf(stream)));
      });
}

}  // namespace kvcache::python
