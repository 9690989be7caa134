#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "commands/commands.h"

namespace kvcache::tools {

absl::StatusOr<Report> ShowLayout(const LayoutSpec& spec) {
  KVCACHE_ASSIGN_OR_RETURN(const PageLayout layout, PageLayout::Create(spec));
  const LayoutSpec& full = layout.spec();
  const bool head_major = full.head_order == HeadOrder::kHnd;
  std::vector<std::vector<std::string>> rows{
      {"plane", "dtype", "shape", "bytes", "row t, head h starts at"}};
  for (const Plane& plane : layout.planes()) {
    const int64_t size = SizeOf(plane.dtype);
    std::string start =
        absl::StrCat(plane.offset, " + ", plane.strides[head_major ? 1 : 0] * size, " t");
    if (full.heads > 1) {
      absl::StrAppend(&start, " + ", plane.strides[head_major ? 0 : 1] * size, " h");
    }
    rows.push_back(
        {std::string(Name(plane.kind)), std::string(Name(plane.dtype)),
         absl::StrCat("[", absl::StrJoin(plane.shape, ", "), "]"),
         absl::StrCat(layout.plane_rows()[plane.kind].bytes() * full.heads * full.rows_per_page),
         start});
  }
  if (const int64_t padding = layout.page_bytes() - layout.bytes_per_token() * full.rows_per_page;
      padding != 0) {
    rows.push_back({"(padding)", "", "", absl::StrCat(padding)});
  }
  const double bits = 8.0 * static_cast<double>(layout.bytes_per_token()) /
                      static_cast<double>(full.heads * full.dim);
  return Report{absl::StrFormat("%s page of %d rows x %d head(s) x %d values, %s: %d bytes\n%s"
                                "  %d bytes a token, %.2f bits a value, fingerprint %016x\n",
                                std::string(Name(full.format)), full.rows_per_page, full.heads,
                                full.dim, std::string(Name(full.head_order)), layout.page_bytes(),
                                Table(rows), layout.bytes_per_token(), bits, layout.Fingerprint()),
                Json::parse(layout.ToJson())};
}

}  // namespace kvcache::tools
