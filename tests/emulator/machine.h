// The part of CUDA C++ that our kernels use, for a host compiler. machine.cpp runs each thread as a fiber.
#pragma once

#include "common/scalar.cuh"

#define __global__
#define __device__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)
#define __cluster_dims__(...)

namespace emulator {

struct Index3 {
  unsigned x, y, z;
};

// Ends the launch with an error.
[[noreturn]] void fail(const char* why);
void yield(bool made_progress);

// Barriers 0 to 15 belong to the block.
void barrier(int id, int threads, bool wait);
void meet_cluster();

// Every lane of the warp brings 8 words, and gets all 32 lanes' words back.
using WarpWords = unsigned[32][8];
const WarpWords& exchange(const unsigned (&mine)[8]);

unsigned char* shared(unsigned address, unsigned bytes, unsigned alignment);

// While it lives, `shared` is that of another block of the cluster. The thread must not yield meanwhile.
class InBlock {
 public:
  explicit InBlock(unsigned rank);
  ~InBlock();

 private:
  unsigned own_;
};

// Asynchronous work is done as late as the program allows, so that a missing wait gives wrong values.
enum Queue { COPIES, STORES, WGMMAS };
struct Deferred {
  void (*function)(const Deferred&);
  const void* pointer;
  unsigned long long words[2];
  int numbers[5];
};
void defer(Queue queue, const Deferred& work);
void commit(Queue queue);
void await(Queue queue, int pending);

}  // namespace emulator

extern emulator::Index3 threadIdx, blockIdx, blockDim, gridDim;

namespace convfind {

struct alignas(8) uint2 {
  u32 x, y;
};
struct alignas(8) int2 {
  int x, y;
};
struct alignas(16) uint4 {
  u32 x, y, z, w;
};
struct alignas(16) float4 {
  float x, y, z, w;
};
struct alignas(16) double2 {
  double x, y;
};

template <class A, class B>
constexpr auto min(A a, B b) {
  return a < b ? a : b;
}
template <class A, class B>
constexpr auto max(A a, B b) {
  return a < b ? b : a;
}
template <class V>
V __ldg(const V* pointer) {
  return *pointer;
}
inline float __uint_as_float(u32 bits) { return bit_cast<float>(bits); }
inline u32 __float_as_uint(float value) { return bit_cast<u32>(value); }
inline float rsqrtf(float v) { return 1 / sqrt(v); }
inline double rsqrt(double v) { return 1 / sqrt(v); }
inline u32 atomicMax(u32* address, u32 value) {
  const u32 old = *address;
  return *address = max(old, value), old;
}
inline int __popc(u32 bits) { return __builtin_popcount(bits); }
inline u32 __umulhi(u32 a, u32 b) { return u64(a) * b >> 32; }
inline u32 __funnelshift_r(u32 low, u32 high, u32 shift) { return (u64(high) << 32 | low) >> shift % 32; }
inline u32 __byte_perm(u32 a, u32 b, u32 selector) {
  u32 result = 0;
  for (int i = 0; i < 4; ++i) result |= u32((u64(b) << 32 | a) >> 8 * (selector >> 4 * i & 7) & 0xff) << 8 * i;
  return result;
}

inline void __syncthreads() { emulator::barrier(0, blockDim.x, true); }
inline bool __syncthreads_or(bool vote) {
  static bool any;
  any |= vote;
  __syncthreads();
  const bool result = any;
  __syncthreads();
  any = false;
  __syncthreads();
  return result;
}
inline void __syncwarp() { emulator::exchange({}); }

template <class V>
V __shfl_sync(u32, V value, int lane, int width = 32) {
  u32 words[8] = {};
  std::memcpy(words, &value, sizeof(V));
  std::memcpy(&value, emulator::exchange(words)[threadIdx.x % 32 / width * width + (lane & (width - 1))], sizeof(V));
  return value;
}
template <class V>
V __shfl_xor_sync(u32 mask, V value, int bits) {
  return __shfl_sync(mask, value, threadIdx.x % 32 ^ bits);
}
template <class V>
V __shfl_down_sync(u32 mask, V value, int delta) {
  return __shfl_sync(mask, value, threadIdx.x % 32 + (threadIdx.x % 32 + delta < 32 ? delta : 0));
}
template <class V>
V __shfl_up_sync(u32 mask, V value, int delta) {
  return __shfl_sync(mask, value, threadIdx.x % 32 - (int(threadIdx.x % 32) >= delta ? delta : 0));
}
inline u32 __ballot_sync(u32, bool vote) {
  u32 words[8] = {vote}, votes = 0;
  const auto all = emulator::exchange(words);
  for (int lane = 0; lane < 32; ++lane) votes |= all[lane][0] << lane;
  return votes;
}

}  // namespace convfind
