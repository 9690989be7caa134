// A key of any format against a few queries, in fp32. The key is decoded once for all of them.
#pragma once

#include "attention/row_pieces.cuh"

namespace kvcache::internal::attention {

// Adds to each of `dots` its query's product. `piece_of(q, column)` points into query q.
template <int kUnrolledPieces, int kQueries, class PieceOf>
__device__ __forceinline__ void DotKey(const StoredRows& keys, const codec::RowAddress& row,
                                       float static_scale, PieceOf piece_of,
                                       float (&dots)[kQueries]) {
  VisitRow(keys.coding.format, [&]<class Row>(Row) {
    const float scale = Row::LoadOuterScale(row, static_scale);
#pragma unroll kUnrolledPieces
    for (uint32_t column = 0; column < keys.coding.dim; column += kPiece) {
      float key[kPiece];
      Row::Decode(Row::LoadPiece(row, column), column, scale, key);
#pragma unroll
      for (int q = 0; q < kQueries; ++q) {
        float query[kPiece];
        LoadVector<DType::kFp32, kPiece, false>(reinterpret_cast<const char*>(piece_of(q, column)),
                                                query);
#pragma unroll
        for (int i = 0; i < kPiece; ++i) dots[q] = fmaf(query[i], key[i], dots[q]);
      }
    }
  });
}

}  // namespace kvcache::internal::attention
