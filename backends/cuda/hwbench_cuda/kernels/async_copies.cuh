// Copies from global to shared memory that a thread does not wait for, in batches.

__device__ inline unsigned shared_address(const void* at) { return __cvta_generic_to_shared(at); }

__device__ inline void fetch_word(void* to, const void* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(to)), "l"(from) : "memory");
}

// Under an `if`, the compiler would work both addresses out again for every copy.
__device__ inline void fetch_16(void* to, const void* from, bool wanted = true) {
  asm volatile("{ .reg .pred p; setp.ne.s32 p, %2, 0; @p cp.async.cg.shared.global.L2::128B [%0], [%1], 16; }"
               :
               : "r"(shared_address(to)), "l"(from), "r"(int(wanted))
               : "memory");
}

// Where it is not wanted it reads nothing, and gives zeros.
__device__ inline void fetch_16_or_zeros(void* to, const void* from, bool wanted) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from), "r"(wanted ? 16 : 0)
               : "memory");
}

// Gives `bytes` of the 16, and zeros for the rest. The copy still reads all 16, so where those may
// reach past a tensor's end, the bytes are loaded one by one.
__device__ inline void fetch_padded(void* to, const void* from, int bytes, bool in_last_row) {
  if (in_last_row && bytes < 16) {
#pragma unroll 1
    for (int i = 0; i < 16; ++i) static_cast<char*>(to)[i] = i < bytes ? static_cast<const char*>(from)[i] : 0;
    return;
  }
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from), "r"(bytes)
               : "memory");
}

__device__ inline void close_batch() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int LATER_BATCHES> __device__ inline void await() {
  asm volatile("cp.async.wait_group %0;" ::"n"(LATER_BATCHES) : "memory");
}
__device__ inline void await_all() { asm volatile("cp.async.wait_all;" ::: "memory"); }
