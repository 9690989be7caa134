#pragma once

#include <functional>
#include <vector>

#include "kvcache/quant/tensor.h"

struct CUgraph_st;
struct CUgraphExec_st;

namespace kvcache::test {

// A stream that does not wait for the default one, and one graph captured on it. On the CPU it is
// null, and only Stall may be called.
class SideStream {
 public:
  explicit SideStream(Device device = Device::Cuda());
  SideStream(const SideStream&) = delete;
  SideStream& operator=(const SideStream&) = delete;
  ~SideStream();

  // Global mode fails on any allocation or wait. Returns whether each node of the graph is a
  // kernel.
  std::vector<bool> Capture(const std::function<void()>& enqueue);
  void Replay() const;

  // Keeps the stream busy for about 50 µs times this.
  void Stall(int times) const;

  Stream stream = nullptr;

 private:
  CUgraph_st* graph_ = nullptr;
  CUgraphExec_st* runnable_ = nullptr;
};

}  // namespace kvcache::test
