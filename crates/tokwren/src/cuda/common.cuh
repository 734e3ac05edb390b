// Element types, kernel arguments and warp reductions. Kernels include no toolkit header.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using i64 = long long;
using u64 = unsigned long long;

using f32 = float;
struct f16 {
  u16 bits;
};
struct bf16 {
  u16 bits;
};
struct e4m3 {
  u8 bits;
};
struct e5m2 {
  u8 bits;
};

// The launcher names the element types here. Its other constants are macros.
TYPES

template <class A, class B>
constexpr bool same = false;
template <class A>
constexpr bool same<A, A> = true;

#define INLINE __forceinline__
#define UNROLL _Pragma("unroll")
#define INFINITY __int_as_float(0x7f800000)
#define NAN __int_as_float(0x7fc00000)

constexpr u32 ALL_LANES = 0xffffffff;
// Running maxima start here, which keeps inf - inf out of the arithmetic.
constexpr float LOWEST = -3.402823466e38f;
constexpr float LOG2_E = 1.442695041f, LN_2 = 0.693147181f;

constexpr int ceil_div(int a, int b) { return (u32(a) + u32(b) - 1) / u32(b); }
constexpr int round_up(int a, int b) { return ceil_div(a, b) * b; }
INLINE int clamp(int x, int low, int high) { return min(max(x, low), high); }

INLINE int lane() { return threadIdx.x % 32; }
// The shuffle tells the compiler that the whole warp agrees, so it can use uniform registers and branches.
INLINE int warp() { return __shfl_sync(ALL_LANES, threadIdx.x / 32, 0); }

INLINE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
INLINE float fast_exp(float x) { return fast_exp2(x * LOG2_E); }

// What a softmax takes from its logarithms, or multiplies its weights by. A sum of zero means a slice of -inf.
template <bool LOGARITHMS>
INLINE float softmax_norm(float sum) {
  return sum == 0 ? 0 : LOGARITHMS ? logf(sum) : __fdividef(1, sum);
}

// The 8-bit float nearest to an f32, saturating.
template <class T>
struct Float8 {
  static constexpr int MANTISSA = same<T, e4m3> ? 3 : 2, BIAS = same<T, e4m3> ? 7 : 15;
  static constexpr float LARGEST = same<T, e4m3> ? 448 : 57344;

  static INLINE T encode(float value) {
    float size = fminf(fabsf(value), LARGEST);
    u32 exponent = max(__float_as_uint(size) >> 23, 128u - BIAS);
    // Adding a power of two whose last place is the format's rounds to nearest even, and counts the steps.
    u32 steps = __float_as_uint(size + __uint_as_float((exponent + 23 - MANTISSA) << 23)) & 0xff;
    u32 code = ((exponent + BIAS - 128) << MANTISSA) + steps;
    return {u8(isnan(value) ? 0x7f : code | __float_as_uint(value) >> 31 << 7)};
  }
};

INLINE float widen(f32 x) { return x; }
INLINE float widen(bf16 x) { return __uint_as_float(u32(x.bits) << 16); }
INLINE float widen(f16 x) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
  return wide;
}

// Two 16-bit values in one register, the first in its low half.
template <class T>
INLINE u32 pack(float first, float second) {
  u32 pair;
  if constexpr (same<T, f16>) {
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
  }
  return pair;
}

template <class T>
INLINE float2 unpack(u32 pair) {
  if constexpr (same<T, bf16>) return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)};
  return {widen(f16{u16(pair)}), widen(f16{u16(pair >> 16)})};
}

template <class T>
INLINE T narrow(float x) {
  if constexpr (sizeof(T) == 4) return x;
  if constexpr (sizeof(T) == 2) return {u16(pack<T>(x, 0))};
  if constexpr (sizeof(T) == 1) return Float8<T>::encode(x);
}

// N adjacent values that move as one access, of up to 16 bytes at a time.
template <class T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Vector {
  static constexpr bool PAIRED = sizeof(T) == 2 && N > 1;
  template <bool, class = void>
  struct Storage {
    using Word = T;
  };
  template <class Unused>
  struct Storage<true, Unused> {
    using Word = u32;
  };
  typename Storage<PAIRED>::Word words[PAIRED ? N / 2 : N];

  INLINE float operator[](int i) const {
    if constexpr (PAIRED) {
      return i % 2 ? unpack<T>(words[i / 2]).y : unpack<T>(words[i / 2]).x;
    } else {
      return widen(words[i]);
    }
  }

  // The vector of value(0), value(1) and so on.
  template <class F>
  static INLINE Vector of(F value) {
    Vector vector;
    UNROLL for (int i = 0; i < N; i += 1 + PAIRED) {
      if constexpr (PAIRED) {
        vector.words[i / 2] = pack<T>(value(i), value(i + 1));
      } else {
        vector.words[i] = narrow<T>(value(i));
      }
    }
    return vector;
  }

  static INLINE Vector load(const T* at) { return *reinterpret_cast<const Vector*>(at); }
  INLINE void store(T* at) const { *reinterpret_cast<Vector*>(at) = *this; }
};

// An argument with the strides of its first N axes, in elements. It is null if the caller left it out.
template <class T, int N = 1>
struct Tensor {
  T* data;
  i64 stride[N];

  INLINE explicit operator bool() const { return data; }

  template <class... Index>
  INLINE T* at(Index... index) const {
    i64 offset = 0;
    int axis = 0;
    ((offset += index * stride[axis++]), ...);
    return data + offset;
  }

  template <class... Index>
  INLINE T& operator()(Index... index) const {
    return *at(index...);
  }
};

// Reductions over the lanes whose numbers differ only in the bits from FROM up to TO. Each of them gets the result.
template <int TO = 32, int FROM = 1>
INLINE float warp_sum(float x) {
  UNROLL for (int bit = FROM; bit < TO; bit *= 2) x += __shfl_xor_sync(ALL_LANES, x, bit);
  return x;
}

template <int TO = 32, int FROM = 1>
INLINE float warp_max(float x) {
  UNROLL for (int bit = FROM; bit < TO; bit *= 2) x = fmaxf(x, __shfl_xor_sync(ALL_LANES, x, bit));
  return x;
}

// The sum over a block. A kernel may take only one, since nothing guards the shared memory for another.
template <int BLOCK_WARPS>
INLINE float block_sum(float x) {
  __shared__ float of_warp[BLOCK_WARPS];
  x = warp_sum(x);
  if (lane() == 0) of_warp[threadIdx.x / 32] = x;
  __syncthreads();
  return warp_sum(lane() < BLOCK_WARPS ? of_warp[lane()] : 0);
}

// The sum over the lanes up to and including this one.
INLINE int warp_scan(int x) {
  UNROLL for (int step = 1; step < 32; step *= 2) {
    int earlier = __shfl_up_sync(ALL_LANES, x, step);
    if (lane() >= step) x += earlier;
  }
  return x;
}

// Brings a line into L1. The load is a real one, since a prefetch stops at L2, and its result is never waited for.
INLINE void prefetch(const void* at) {
  asm volatile("{.reg .b16 unused; ld.relaxed.cta.global.u8 unused, [%0];}" ::"l"(at));
}

// Starts a run of bytes on its way to L2. Both ends are multiples of 16.
INLINE void prefetch_to_l2(const void* from, int bytes) {
#if __CUDA_ARCH__ >= 900
  if (bytes > 0) asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
#endif
}

// Waits for the kernel before this one, and then lets the next one start. So whatever a kernel does before this call
// overlaps only its predecessor, and may read anything that was complete before that began.
INLINE void await_inputs() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;\n griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// Every kernel takes one struct, which its launcher mirrors.
#define KERNEL(name, ...)                                                                \
  static_assert(sizeof(Args) == ARGS_BYTES, "the launcher has another argument struct"); \
  extern "C" __global__ void __launch_bounds__(__VA_ARGS__) name(const __grid_constant__ Args args)
