#include "attention/tuned.cuh"

namespace kvcache::internal::attention {

template int LaunchTunedWidth<codec::Nvfp4, 256>(const TunedRound&, cuda::Queue);

}  // namespace kvcache::internal::attention
