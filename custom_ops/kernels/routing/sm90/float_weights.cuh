// How many_tokens.cu multiplies float32 weights: a thread splits its own into terms of x's type, in
// registers, and wgmma takes each term from there.
//
// Tensor cores truncate their accumulators instead of rounding them, and over a long K that error
// would grow. So each line starts from zero, and its result is added with an ordinary float32 add.
#pragma once

#include "kernels/arch/sm90/wgmma.cuh"
#include "kernels/common/launch.cuh"

namespace paddle_moe::sm90 {

constexpr int kLineFloats = kLineBytes / sizeof(float);

// The first of a thread's two experts within its warpgroup. Half a warp reads four rows at once,
// and the swizzle keeps them in different banks only if no two are neighbours.
__device__ __forceinline__ int float_weights_row() {
  return threadIdx.x / 32 % 4 * 16 + threadIdx.x % 16 / 4 * 2 + threadIdx.x % 32 / 16;
}

// float16 has few exponents. So this scales a row's line by the power of two that takes its largest
// weight near float16's largest, and returns the factor that undoes it. Four lanes share the row.
__device__ __forceinline__ float fit_to_half(float2 (&pairs)[4]) {
  float most = 0.f;
  for (const float2& pair : pairs) most = fmaxf(most, fmaxf(fabsf(pair.x), fabsf(pair.y)));
  for (int lanes = 1; lanes < 4; lanes *= 2)
    most = fmaxf(most, __shfl_xor_sync(kWholeWarp, most, lanes));
  constexpr int kBias = 127, kTarget = 14;
  const int exponent = max((__float_as_int(most) >> 23) - kTarget, 1);
  const float scale = __int_as_float((2 * kBias - exponent) << 23);
  for (float2& pair : pairs) pair = {pair.x * scale, pair.y * scale};
  return __int_as_float(exponent << 23);
}

// Accumulates one line of K for a consumer's 64 experts. `tokens` is the address in shared memory
// of the same K in x's lines.
template <class T, int kTokens>
__device__ __forceinline__ void mma_float_line(const uint8_t* weights, uint32_t tokens,
                                               float (&acc)[kTokens / 2]) {
  // Two float16 terms hold 23 bits, because the second has a sign of its own.
  constexpr bool kIsHalf = std::is_same_v<T, half>;
  constexpr int kTerms = kIsHalf ? 2 : 3, kSlices = kLineFloats / 16;
  const int row = float_weights_row(), lane = threadIdx.x % 4;
  uint32_t terms[kTerms][kSlices][4];
  float scales[2] = {1.f, 1.f};
#pragma unroll
  for (int e = 0; e < 2; ++e) {
    float2 pairs[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int chunk = (2 * i + lane / 2) ^ row % 8;
      pairs[i] = reinterpret_cast<const float2*>(weights +
                                                 (row + 8 * e) * kLineBytes)[2 * chunk + lane % 2];
    }
    if constexpr (kIsHalf) scales[e] = fit_to_half(pairs);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      for (auto& term : terms) {
        uint32_t& word = term[i / 2][i % 2 * 2 + e];
        word = take_term<T>(pairs[i]);
        cute::warpgroup_fence_operand(word);
      }
    }
  }

  float line_acc[kTokens / 2];
  cute::warpgroup_arrive();
#pragma unroll
  for (int i = 0; i < kTerms * kSlices; ++i) {  // the smallest terms first
    const int k = i % kSlices;
    issue<FromRegisters<T, kTokens>>(terms[kTerms - 1 - i / kSlices][k],
                                     describe(tokens / 16 + k * kAlongLine), line_acc, i > 0,
                                     std::make_index_sequence<kTokens / 2>{});
  }
  cute::warpgroup_commit_batch();
  cute::warpgroup_wait<0>();
  fence_accumulators(line_acc);
#pragma unroll
  for (int i = 0; i < kTokens / 2; ++i) acc[i] = fmaf(line_acc[i], scales[i / 2 % 2], acc[i]);
  fence_accumulators(acc);  // Without this the next line starts first, and needs more registers.
}

}  // namespace paddle_moe::sm90
