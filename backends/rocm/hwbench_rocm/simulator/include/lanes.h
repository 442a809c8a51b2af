// The chip's instructions, for a host compiler. A lane is a fiber: it runs until it needs the rest
// of its wave or block, and lanes.cpp then runs the others up to the same point.
#pragma once

namespace simulated {

struct Index { unsigned x, y, z; };
struct Place { Index thread, block, block_size, grid_size; int lane; };
extern Place place;
extern unsigned long long arguments[];
extern char dynamic_lds[];

constexpr int FIRST_LANE = 1 << 30;

void barrier();
void wave_barrier(int line);
int read_lane(int word, int lane, int line);
unsigned long long ballot(bool vote, int line);
void fence(bool device_wide, bool releases, bool acquires);
// `caller` is the return address into the kernel.
void atomic_load(const void* address, int bytes, const void* caller);
void atomic_update(const void* address, int bytes, const void* caller);
void atomic_updated(const void* address, bool changed, const void* caller);
void trap();

constexpr bool releases(int order) { return order >= __ATOMIC_RELEASE; }
constexpr bool acquires(int order) { return order != __ATOMIC_RELAXED && order != __ATOMIC_RELEASE; }

// The scopes are "wavefront", "workgroup", "agent", and "" for the system.
inline void fence_within(int order, const char* scope) {
  if (scope[0] != 's' && !(scope[0] == 'w' && scope[1] == 'a')) fence(scope[0] != 'w', releases(order), acquires(order));
}

// One 16×16×16 product. Operands are float16 and results float32, laid out as the family has them.
enum Family { GFX9, GFX11, GFX12 };
void multiply_add(Family family, const void* a, const void* b, void* c, int line);

template <Family FAMILY, int HALVES, int FLOATS, class A, class C>
C matrix_product(A a, A b, C c, int line) {
  static_assert(sizeof(A) == 2 * HALVES && sizeof(C) == 4 * FLOATS,
                "these are not the fragment sizes of this chip's matrix instruction");
  multiply_add(FAMILY, &a, &b, &c, line);
  return c;
}

inline int dot4(bool a_signed, unsigned a, bool b_signed, unsigned b, int sum, bool clamp) {
  long long total = sum;
  for (int shift = 0; shift < 32; shift += 8) {
    const unsigned char x = a >> shift, y = b >> shift;
    total += (a_signed ? (signed char)x : x) * (b_signed ? (signed char)y : y);
  }
  return clamp && total != int(total) ? (total < 0 ? -0x7fffffff - 1 : 0x7fffffff) : int(total);
}

// What each parameter of a kernel is, as NumPy's kind and a size: "p8i4f4".
template <class T> constexpr char KIND = __is_class(T) || __is_union(T) ? '?' : 'i';
template <class T> constexpr char KIND<T*> = 'p';
template <> inline constexpr char KIND<_Float16> = 'f';
template <> inline constexpr char KIND<float> = 'f';
template <> inline constexpr char KIND<double> = 'f';

#define UNWATCHED __attribute__((noinline, no_sanitize("thread", "kernel-address")))

template <class... Parameters> UNWATCHED void describe(void (*)(Parameters...), char* text) {
  const char kinds[] = {KIND<Parameters>..., 0}, sizes[] = {char('0' + sizeof(Parameters) % 10)..., 0};
  for (int i = 0; kinds[i]; ++i) *text++ = kinds[i], *text++ = sizes[i];
}

template <class T> T argument(int position) {
  T value;
  __builtin_memcpy(&value, &arguments[position], sizeof value);
  return value;
}

template <class... Parameters> void call(void (*kernel)(Parameters...)) {
  // Braces, because they take the arguments in order.
  struct Call {
    Call(void (*kernel)(Parameters...), Parameters... given) { kernel(given...); }
  };
  int position = 0;
  Call{kernel, argument<Parameters>(position++)...};
}

}  // namespace simulated

// A chip has only its own family's instructions, so another's do not compile here either.
#if defined(__GFX12__)
#define __builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12(...) \
  simulated::matrix_product<simulated::GFX12, 8, 8>(__VA_ARGS__, __LINE__)
#elif defined(__GFX11__)
#define __builtin_amdgcn_wmma_f32_16x16x16_f16_w32(...) \
  simulated::matrix_product<simulated::GFX11, 16, 8>(__VA_ARGS__, __LINE__)
#elif defined(__GFX9__)
#define __builtin_amdgcn_mfma_f32_16x16x16f16(a, b, c, cbsz, abid, blgp)                  \
  ({                                                                                      \
    static_assert(!(cbsz) && !(abid) && !(blgp), "the simulator lacks MFMA's broadcasts"); \
    simulated::matrix_product<simulated::GFX9, 4, 4>(a, b, c, __LINE__);                  \
  })
#endif

#if defined(__GFX9__)
#define __builtin_amdgcn_sdot4(a, b, sum, clamp) simulated::dot4(true, a, true, b, sum, clamp)
#else
#define __builtin_amdgcn_sudot4 simulated::dot4
#endif
#define __builtin_amdgcn_s_barrier() simulated::barrier()
#define __builtin_amdgcn_wave_barrier() simulated::wave_barrier(__LINE__)
#define __builtin_amdgcn_fence(order, scope, ...) simulated::fence_within(order, scope)
#define __builtin_amdgcn_s_sleep(cycles) ((void)0)
#define __builtin_amdgcn_sched_barrier(mask) ((void)0)
#define __builtin_amdgcn_ds_bpermute(at, word) simulated::read_lane(word, (at) >> 2, __LINE__)
#define __builtin_amdgcn_readfirstlane(word) simulated::read_lane(word, simulated::FIRST_LANE, __LINE__)
#define __builtin_amdgcn_exp2f __builtin_exp2f
#define __builtin_amdgcn_rcpf(x) (1.0f / (x))
#define __builtin_amdgcn_rsqf(x) (1.0f / __builtin_sqrtf(x))
#define __builtin_trap simulated::trap
