#pragma once

// Makes a step's tensors on the device, from a few words for each sequence and the table entries
// that changed. Each sequence has a lasting row of page ids there, which is brought up to date and
// then copied out in the batch's order. The same launch clears the step's new pages, since a launch
// is most of what a step costs the host. Both back ends run this code.

#include <cstdint>

#include "cuda/launch.h"
#include "kvcache/codec/bits.h"
#include "kvcache/quant/tensor.h"

namespace kvcache::internal {

inline constexpr int kMaxBatchGroups = 16;

// These three are written by the host, in pinned memory that the kernel reads in place.
struct alignas(16) StagedSequence {
  int32_t start;
  int32_t length;
  int32_t unsettled;
  int32_t offset;
};

struct alignas(16) StagedTable {
  int32_t first;
  int32_t end;
  int32_t changed;
  int32_t changes_at;  // Among the staged words. After the changes come any pages behind the
                       // window, or a recurrent group's slot to read.
  int32_t csr_offset;
  int32_t written_from;
  int32_t lasting_row;
  int32_t row_offset;
};

// One page, in every layer of a region.
struct alignas(16) StagedClear {
  char* page;
  int64_t layer_stride;
  uint32_t layers;
  uint32_t page_bytes;
};

// It never changes, and stays on the device.
struct BatchGroupJob {
  codec::Divider ratio;
  codec::Divider rows_per_page;
  int64_t columns;
  int32_t* lasting;  // [rows, columns]
  int32_t* extents;  // [sequences, 2]: the part of each row of the page table that may not be -1.
  int64_t* slots;
  int32_t* page_table;
  int32_t* rows;
  int32_t* row_offsets;
  int32_t* csr_offsets;
  int32_t* csr_pages;
  int32_t* last_page_rows;
  int32_t* read_slots;  // These two are null unless the group is recurrent.
  int32_t* write_slots;
  int32_t keep_first;
  int32_t first_pages;  // Of those rows. Every step writes their part of the page table anew.

  // How many of the first pages a table still has before its entry `first`.
  KVCACHE_HD int32_t PagesBehindWindow(int32_t first) const {
    return first < first_pages ? first : first_pages;
  }
};

struct BatchJob {
  const int32_t* staged;
  const StagedSequence* sequences;
  const StagedTable* tables;  // [groups, count]
  const StagedClear* clears;
  const int64_t* staged_masks;  // [tokens], or null if no drafts branch.
  int32_t clear_count;
  int32_t count;
  int32_t tokens;
  // How far the tensors hold anything but padding, in this batch or the last. `touched` is not 0.
  int32_t touched;
  int32_t touched_tokens;
  int32_t max_sequences;
  int32_t group_count;
  int32_t* lengths;
  int32_t* offsets;
  int32_t* starts;
  int32_t* unsettled;
  int64_t* positions;
  int64_t* tree_mask;
  const BatchGroupJob* groups;
  int32_t csr_totals[kMaxBatchGroups];
  int32_t row_totals[kMaxBatchGroups];
};

// The work for place `i` of the batch in one group, shared by `lanes` workers. All must have done
// Update before any does Emit.
class BatchPlace {
 public:
  KVCACHE_HD BatchPlace(const BatchJob& job, int32_t i, int32_t group, int32_t lane, int32_t lanes)
      : job_(job),
        group_(job.groups[group]),
        csr_total_(job.csr_totals[group]),
        row_total_(job.row_totals[group]),
        leads_(group == 0),
        i_(i),
        lane_(lane),
        lanes_(lanes) {
    if (i < job.count) {
      sequence_ = job.sequences[i];
      table_ = job.tables[group * job.count + i];
    }
    lasting_ = group_.lasting + table_.lasting_row * group_.columns;
  }

  KVCACHE_HD void Update() const {
    for (int32_t entry = table_.changed + lane_; entry < table_.end; entry += lanes_) {
      lasting_[entry] = job_.staged[table_.changes_at + (entry - table_.changed)];
    }
    int32_t* row = group_.page_table + i_ * group_.columns;
    const int32_t behind_at = table_.changes_at + (table_.end - table_.changed);
    for (int32_t entry = lane_; entry < group_.first_pages; entry += lanes_) {
      row[entry] = entry < table_.first ? job_.staged[behind_at + entry] : -1;
    }
    const int32_t earlier_first = group_.extents[2 * i_];
    const int32_t from = earlier_first > group_.first_pages ? earlier_first : group_.first_pages;
    const int32_t to = group_.extents[2 * i_ + 1];
    for (int32_t entry = from + lane_; entry < to && entry < table_.first; entry += lanes_)
      row[entry] = -1;
    for (int32_t entry = (from > table_.end ? from : table_.end) + lane_; entry < to;
         entry += lanes_) {
      row[entry] = -1;
    }
  }

  KVCACHE_HD void Emit() const {
    // In locals, which no store can alias, so that the CPU's loop is vectorized.
    const int32_t* pages = lasting_ + table_.first;
    int32_t* dense = group_.page_table + i_ * group_.columns + table_.first;
    int32_t* compact = group_.csr_pages + table_.csr_offset;
    const int32_t count = table_.end - table_.first;
    const int32_t lanes = lanes_;
    for (int32_t entry = lane_; entry < count; entry += lanes)
      dense[entry] = compact[entry] = pages[entry];
    for (int32_t token = lane_; token < sequence_.length - sequence_.start; token += lanes_) {
      group_.slots[sequence_.offset + token] = SlotOf(sequence_.start + token);
      if (leads_) EmitPosition(token);
    }
    if (lane_ == 0) EmitScalars();
    Pad();
  }

 private:
  KVCACHE_HD int64_t SlotOf(int32_t position) const {
    if (group_.read_slots != nullptr)
      return position >= table_.written_from ? lasting_[position - table_.written_from] : -1;
    const auto [row, within] = group_.ratio.Divide(position);
    const bool written = position >= table_.written_from || position < group_.keep_first;
    if (!written || within + 1 != group_.ratio.divisor()) return -1;
    const auto [entry, in_page] = group_.rows_per_page.Divide(row);
    return int64_t{lasting_[entry]} * group_.rows_per_page.divisor() + in_page;
  }

  KVCACHE_HD void EmitPosition(int32_t token) const {
    const int32_t at = sequence_.offset + token;
    const int64_t mask = job_.staged_masks != nullptr ? job_.staged_masks[at] : -1;
    int32_t depth = token;
    if (mask != -1) {
      depth = -1;
      for (auto bits = static_cast<uint64_t>(mask); bits != 0; bits &= bits - 1) ++depth;
    }
    job_.positions[at] = sequence_.start + depth;
    job_.tree_mask[at] = mask;
  }

  KVCACHE_HD void EmitScalars() const {
    const int32_t rows = group_.read_slots != nullptr
                             ? table_.end
                             : static_cast<int32_t>(group_.ratio.Divide(sequence_.length).quotient);
    group_.extents[2 * i_] = table_.first;
    group_.extents[2 * i_ + 1] = table_.end;
    group_.rows[i_] = rows;
    group_.last_page_rows[i_] =
        table_.end > table_.first ? group_.rows_per_page.Divide(rows - 1).remainder + 1 : 0;
    if (i_ < job_.count) {
      group_.csr_offsets[i_] = table_.csr_offset;
      group_.row_offsets[i_] = table_.row_offset;
    }
    if (group_.read_slots != nullptr) {
      group_.read_slots[i_] = i_ < job_.count ? job_.staged[table_.changes_at + table_.end] : 0;
      group_.write_slots[i_] = table_.end > 0 ? lasting_[0] : 0;
    }
    if (!leads_) return;
    job_.lengths[i_] = sequence_.length;
    job_.starts[i_] = sequence_.start;
    job_.unsettled[i_] = sequence_.unsettled;
    if (i_ < job_.count) job_.offsets[i_] = sequence_.offset;
  }

  // All places share this.
  KVCACHE_HD void Pad() const {
    const int32_t worker = i_ * lanes_ + lane_;
    const int32_t workers = job_.touched * lanes_;
    for (int32_t token = job_.tokens + worker; token < job_.touched_tokens; token += workers) {
      group_.slots[token] = -1;
      if (!leads_) continue;
      job_.positions[token] = 0;
      job_.tree_mask[token] = -1;
    }
    for (int32_t place = job_.count + worker; place <= job_.max_sequences; place += workers) {
      group_.csr_offsets[place] = csr_total_;
      group_.row_offsets[place] = row_total_;
      if (leads_) job_.offsets[place] = job_.tokens;
    }
  }

  const BatchJob& job_;
  BatchGroupJob group_;
  int32_t csr_total_;
  int32_t row_total_;
  bool leads_;  // The first group also writes what no group owns.
  int32_t i_;
  int32_t lane_;
  int32_t lanes_;
  StagedSequence sequence_{};
  StagedTable table_{};
  int32_t* lasting_;
};

// Returns a cudaError_t.
int LaunchBatchJob(const BatchJob& job, cuda::Queue queue);

}  // namespace kvcache::internal
