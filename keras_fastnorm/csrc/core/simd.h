// Vectors of floats, as wide as the instruction set that this file is compiled for.
//
// Everything compiled per instruction set has internal linkage and uses no standard templates:
// otherwise the linker could pick an AVX-512 copy of a function for every caller.
#pragma once

#include <cstdint>
#include <cstring>

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace fastnorm {
namespace {

// FASTNORM_EMULATE_16_LANES lets tests run AVX-512's width on a CPU that lacks it.
#if defined(FASTNORM_EMULATE_16_LANES)
constexpr int kLanes = 16;
#elif defined(__AVX512F__)
#define FASTNORM_AVX512
constexpr int kLanes = 16;
#elif defined(__AVX2__)
#define FASTNORM_AVX2
constexpr int kLanes = 8;
#else
#if defined(__aarch64__)
#define FASTNORM_NEON
#elif defined(__x86_64__)
#define FASTNORM_SSE2
#endif
constexpr int kLanes = 4;
#endif

#define FASTNORM_INLINE inline __attribute__((always_inline))
#define FASTNORM_LAMBDA __attribute__((always_inline))

using Vec = float __attribute__((vector_size(4 * kLanes)));
using Wide = double __attribute__((vector_size(4 * kLanes)));
using Bits = uint32_t __attribute__((vector_size(4 * kLanes)));
using Bits16 = uint16_t __attribute__((vector_size(2 * kLanes)));

struct Half {
  uint16_t bits;
};
struct BFloat16 {
  uint16_t bits;
};

template <class To, class From>
FASTNORM_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

FASTNORM_INLINE Vec splat(float value) { return value - Vec{}; }

// a * b + c. Contraction is off, so the forward and backward passes round alike.
FASTNORM_INLINE Vec mul_add(Vec a, Vec b, Vec c) {
#if defined(FASTNORM_AVX512)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(FASTNORM_AVX2)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(FASTNORM_NEON)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

FASTNORM_INLINE Wide mul_add(Wide a, Wide b, Wide c) {
#if defined(FASTNORM_AVX512)
  return _mm512_fmadd_pd(a, b, c);
#elif defined(FASTNORM_AVX2)
  return _mm256_fmadd_pd(a, b, c);
#elif defined(FASTNORM_NEON)
  return vfmaq_f64(c, a, b);
#else
  return a * b + c;
#endif
}

// Half of a vector's lanes, as doubles.
template <int Which>
FASTNORM_INLINE Wide half_of(Vec v) {
#if defined(FASTNORM_AVX512)
  return _mm512_maskz_cvtps_pd(0xff, _mm512_maskz_extractf32x8_ps(0xff, v, Which));
#elif defined(FASTNORM_AVX2)
  return _mm256_cvtps_pd(Which ? _mm256_extractf128_ps(v, 1) : _mm256_castps256_ps128(v));
#elif defined(FASTNORM_NEON)
  return Which ? vcvt_high_f64_f32(v) : vcvt_f64_f32(vget_low_f32(v));
#elif defined(FASTNORM_SSE2)
  return _mm_cvtps_pd(Which ? _mm_movehl_ps(v, v) : bit_cast<__m128>(v));
#else
  Wide wide;
  for (int i = 0; i < kLanes / 2; ++i) wide[i] = v[Which * kLanes / 2 + i];
  return wide;
#endif
}
FASTNORM_INLINE Wide low_half(Vec v) { return half_of<0>(v); }
FASTNORM_INLINE Wide high_half(Vec v) { return half_of<1>(v); }

FASTNORM_INLINE Vec sqrt(Vec v) {
#if defined(FASTNORM_AVX512)
  return _mm512_maskz_sqrt_ps(0xffff, v);
#elif defined(FASTNORM_AVX2)
  return _mm256_sqrt_ps(v);
#elif defined(FASTNORM_NEON)
  return vsqrtq_f32(v);
#elif defined(FASTNORM_SSE2)
  return _mm_sqrt_ps(v);
#else
  for (int i = 0; i < kLanes; ++i) v[i] = __builtin_sqrtf(v[i]);
  return v;
#endif
}

// max, min and clamp that pass on a NaN in v.
FASTNORM_INLINE Vec at_least(Vec v, Vec low) { return v < low ? low : v; }
FASTNORM_INLINE Vec at_most(Vec v, Vec high) { return v > high ? high : v; }
FASTNORM_INLINE Vec clamp(Vec v, float low, float high) {
  return at_most(at_least(v, splat(low)), splat(high));
}

// e^v = 2^n * e^r with |r| <= ln(2) / 2, and e^r by its Taylor series to r^7 (error 5e-9).
// Calls `finish` with 2^n, r, and (e^r - 1) / r.
template <class Finish>
FASTNORM_INLINE Vec from_exponential(Vec v, Finish finish) {
  constexpr float kRound = 12582912.f + 127;  // 1.5 * 2^23, plus the exponent's bias
  const Vec biased = mul_add(v, splat(1.44269504f), splat(kRound));
  const Vec n = biased - kRound;
  const Vec r = mul_add(n, splat(2.12194440e-4f), mul_add(n, splat(-0.693359375f), v));
  constexpr float kSeries[] = {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1.f};
  Vec sum = splat(1.f / 5040);
  for (float coefficient : kSeries) sum = mul_add(sum, r, splat(coefficient));
  return finish(bit_cast<Vec>(bit_cast<Bits>(biased) << 23), r, sum);
}

// Gives 0 below -87.7 and infinity above 88.4.
FASTNORM_INLINE Vec exp(Vec v) {
  return from_exponential(clamp(v, -88.f, 88.8f), [](Vec power, Vec r, Vec sum) FASTNORM_LAMBDA {
    return mul_add(sum, r, splat(1)) * power;
  });
}

// e^v - 1, for |v| below 87.
FASTNORM_INLINE Vec expm1(Vec v) {
  return from_exponential(v, [](Vec power, Vec r, Vec sum)
                                 FASTNORM_LAMBDA { return mul_add(sum * r, power, power - 1.f); });
}

FASTNORM_INLINE double sum_lanes(Vec v) {
  double sum = 0;
  for (int i = 0; i < kLanes; ++i) sum += v[i];
  return sum;
}

FASTNORM_INLINE double sum_lanes(Wide v) {
  double sum = 0;
  for (int i = 0; i < kLanes / 2; ++i) sum += v[i];
  return sum;
}

// The low and high 32 bits of each lane's 64-bit product.
FASTNORM_INLINE void multiply_wide(Bits a, uint32_t b, Bits& low, Bits& high) {
#if defined(FASTNORM_AVX512)
  const __m512i x = bit_cast<__m512i>(a), y = _mm512_set1_epi32(static_cast<int>(b));
  const __m512i even = _mm512_maskz_mul_epu32(0xff, x, y);
  const __m512i odd = _mm512_maskz_mul_epu32(0xff, _mm512_maskz_srli_epi64(0xff, x, 32), y);
  low = bit_cast<Bits>(_mm512_mask_shuffle_epi32(even, 0xaaaa, odd, _MM_PERM_CDAB));
  high = bit_cast<Bits>(_mm512_mask_shuffle_epi32(odd, 0x5555, even, _MM_PERM_CDAB));
#elif defined(FASTNORM_AVX2)
  const __m256i x = bit_cast<__m256i>(a), y = _mm256_set1_epi32(static_cast<int>(b));
  const __m256i even = _mm256_mul_epu32(x, y), odd = _mm256_mul_epu32(_mm256_srli_epi64(x, 32), y);
  low = a * b;
  high = bit_cast<Bits>(_mm256_blend_epi32(_mm256_srli_epi64(even, 32), odd, 0xaa));
#else
  uint32_t words[kLanes];
  for (int i = 0; i < kLanes; ++i) words[i] = static_cast<uint32_t>(uint64_t{a[i]} * b >> 32);
  low = a * b, memcpy(&high, words, sizeof high);
#endif
}

// Transposes each block of four lanes by four vectors.
FASTNORM_INLINE void transpose_fours(Bits (&rows)[4]) {
#if defined(FASTNORM_AVX2) || defined(FASTNORM_AVX512)
  const auto zip = [](Bits& a, Bits& b) FASTNORM_LAMBDA {
    const Vec x = bit_cast<Vec>(a), y = bit_cast<Vec>(b);
#if defined(FASTNORM_AVX512)
    a = bit_cast<Bits>(_mm512_maskz_unpacklo_ps(0xffff, x, y)),
    b = bit_cast<Bits>(_mm512_maskz_unpackhi_ps(0xffff, x, y));
#else
    a = bit_cast<Bits>(_mm256_unpacklo_ps(x, y)), b = bit_cast<Bits>(_mm256_unpackhi_ps(x, y));
#endif
  };
  zip(rows[0], rows[2]), zip(rows[1], rows[3]), zip(rows[0], rows[1]), zip(rows[2], rows[3]);
#else
  const Bits old[4] = {rows[0], rows[1], rows[2], rows[3]};
  for (int i = 0; i < 4; ++i) {
    for (int lane = 0; lane < kLanes; ++lane) rows[i][lane] = old[lane % 4][lane / 4 * 4 + i];
  }
#endif
}

FASTNORM_INLINE Bits widen(Bits16 h) {
#if defined(FASTNORM_AVX2)
  return bit_cast<Bits>(_mm256_cvtepu16_epi32(bit_cast<__m128i>(h)));
#else
  return __builtin_convertvector(h, Bits);
#endif
}

FASTNORM_INLINE Bits16 narrow(Bits b) { return __builtin_convertvector(b, Bits16); }

FASTNORM_INLINE Vec decode(Bits16 h, BFloat16) { return bit_cast<Vec>(widen(h) << 16); }

FASTNORM_INLINE Bits16 encode(Vec v, BFloat16) {
  const Bits b = bit_cast<Bits>(v);
  const Bits nearest_even = (b + 0x7fff + ((b >> 16) & 1)) >> 16;
  return narrow(v == v ? nearest_even : Bits{} + 0x7fc0);
}

FASTNORM_INLINE Vec decode(Bits16 h, Half) {
#if defined(FASTNORM_AVX512)
  return _mm512_maskz_cvtph_ps(0xffff, bit_cast<__m256i>(h));
#elif defined(FASTNORM_AVX2)
  return _mm256_cvtph_ps(bit_cast<__m128i>(h));
#elif defined(FASTNORM_NEON)
  return vcvt_f32_f16(bit_cast<float16x4_t>(h));
#else
  const Bits wide = widen(h), size = wide & 0x7fff;
  const Bits normal = (size << 13) + (112u << 23);
  // One unit in the last place of 0.5 is the smallest half.
  const Bits tiny = bit_cast<Bits>(bit_cast<Vec>(size + 0x3f000000) - 0.5f);
  const Bits value = size < 0x400 ? tiny : size < 0x7c00 ? normal : normal | 0x7f800000;
  return bit_cast<Vec>(value | (wide & 0x8000) << 16);
#endif
}

FASTNORM_INLINE Bits16 encode(Vec v, Half) {
#if defined(FASTNORM_AVX512)
  return bit_cast<Bits16>(_mm512_maskz_cvtps_ph(0xffff, v, _MM_FROUND_TO_NEAREST_INT));
#elif defined(FASTNORM_AVX2)
  return bit_cast<Bits16>(_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
#elif defined(FASTNORM_NEON)
  return bit_cast<Bits16>(vcvt_f16_f32(v));
#else
  const Bits b = bit_cast<Bits>(v), size = b & 0x7fffffff;
  const Bits normal = (size - (112u << 23) + 0xfff + ((size >> 13) & 1)) >> 13;
  const Bits tiny = bit_cast<Bits>(bit_cast<Vec>(size) + 0.5f) - 0x3f000000;
  const Bits huge = size > 0x7f800000 ? Bits{} + 0x7e00 : Bits{} + 0x7c00;
  const Bits value = size < (113u << 23) ? tiny : size < (143u << 23) ? normal : huge;
  return narrow(value | (b >> 16 & 0x8000));
#endif
}

// Reads n <= kLanes elements. The other lanes are zero.
template <class T>
FASTNORM_INLINE Vec load(const T* from, int n = kLanes) {
#if defined(FASTNORM_AVX512)
  if (n < kLanes)
    return decode(bit_cast<Bits16>(_mm256_maskz_loadu_epi16((1u << n) - 1, from)), T{});
#endif
  Bits16 raw{};
  memcpy(&raw, from, n * sizeof(T));
  return decode(raw, T{});
}

FASTNORM_INLINE Vec load(const float* from, int n = kLanes) {
#if defined(FASTNORM_AVX512)
  if (n < kLanes) return _mm512_maskz_loadu_ps((1u << n) - 1, from);
#elif defined(FASTNORM_AVX2)
  const __m256i lanes = _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7);
  if (n < kLanes) return _mm256_maskload_ps(from, _mm256_cmpgt_epi32(_mm256_set1_epi32(n), lanes));
#endif
  Vec v{};
  memcpy(&v, from, n * sizeof(float));
  return v;
}

// Reads kLanes bytes.
FASTNORM_INLINE Bits load_bytes(const uint8_t* from) {
  uint8_t bytes __attribute__((vector_size(kLanes)));
  memcpy(&bytes, from, kLanes);
#if defined(FASTNORM_AVX512)
  return bit_cast<Bits>(_mm512_maskz_cvtepu8_epi32(0xffff, bit_cast<__m128i>(bytes)));
#elif defined(FASTNORM_AVX2)
  return bit_cast<Bits>(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(bit_cast<int64_t>(bytes))));
#else
  return __builtin_convertvector(bytes, Bits);
#endif
}

template <class T>
FASTNORM_INLINE void store(T* to, Vec v, int n = kLanes) {
  const Bits16 raw = encode(v, T{});
#if defined(FASTNORM_AVX512)
  if (n < kLanes) return _mm256_mask_storeu_epi16(to, (1u << n) - 1, bit_cast<__m256i>(raw));
#endif
  memcpy(to, &raw, n * sizeof(T));
}

FASTNORM_INLINE void store(float* to, Vec v, int n = kLanes) {
#if defined(FASTNORM_AVX512)
  if (n < kLanes) return _mm512_mask_storeu_ps(to, (1u << n) - 1, v);
#elif defined(FASTNORM_AVX2)
  if (n < kLanes) {  // in pieces, since a masked store is slow on AMD's cores
    __m128 rest = _mm256_castps256_ps128(v);
    if (n & 4) _mm_storeu_ps(to, rest), rest = _mm256_extractf128_ps(v, 1), to += 4;
    if (n & 2) memcpy(to, &rest, 2 * sizeof(float)), rest = _mm_movehl_ps(rest, rest), to += 2;
    if (n & 1) _mm_store_ss(to, rest);
    return;
  }
#endif
  memcpy(to, &v, n * sizeof(float));
}

// A store that bypasses the cache, and so doesn't read the line first. `to` must be aligned, and
// end_streaming() must come before another thread reads it.
FASTNORM_INLINE void stream(float* to, Vec v) {
#if defined(FASTNORM_AVX512)
  _mm512_stream_ps(to, v);
#elif defined(FASTNORM_AVX2)
  _mm256_stream_ps(to, v);
#else
  store(to, v);
#endif
}

FASTNORM_INLINE void end_streaming() {
#if defined(__x86_64__)
  _mm_sfence();
#endif
}

// Prefetches base[index]. The address is computed as an integer, since it may lie past the end. A
// `Locality` of 3 asks for the L1 cache, and 2 for L2.
template <int Locality = 3, class T>
FASTNORM_INLINE void fetch(const T* base, int64_t index) {
  __builtin_prefetch(reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(base) + index * sizeof(T)),
                     0, Locality);
}

template <int Value>
struct Constant {
  static constexpr int kValue = Value;
};

// Calls body(index, lanes) over [0, size). Inlining makes `lanes` a constant in the main loop.
template <class Body>
FASTNORM_INLINE void for_each_vector(int size, Body body) {
  int i = 0;
  for (; i + kLanes <= size; i += kLanes) body(i, kLanes);
  if (i < size) body(i, (size - i) & (kLanes - 1));
}

}  // namespace
}  // namespace fastnorm
