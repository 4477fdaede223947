// How the blocks of a cluster reach each other's shared memory.
#pragma once

#include <cute/arch/cluster_sm90.hpp>

#include "kernels/arch/sm90/barrier.cuh"

namespace paddle_moe::sm90 {

// The address that `here` has in the shared memory of the cluster's block `rank`.
__device__ __forceinline__ uint32_t in_block(int rank, const void* here) {
  return cute::set_block_rank(cute::cast_smem_ptr_to_uint(here), rank);
}

// The rest is for a cluster of two blocks.
constexpr uint16_t kBothBlocks = 0b11;  // as a multicast's mask

__device__ __forceinline__ bool is_in_cluster() { return cute::cluster_shape().x == 2; }
__device__ __forceinline__ int rank_in_cluster() { return blockIdx.x % 2; }

// arrive_for(), on the other block's copy of the barrier.
__device__ __forceinline__ void arrive_in_other_block(const Barrier& barrier, int count) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0], %1;" ::"r"(
                   in_block(rank_in_cluster() ^ 1, &barrier)),
               "r"(count));
}

// Brings a number from a cluster's first block to its second. The number travels as the barrier's
// bytes, which needs no fence.
struct Mailbox {
  Barrier arrived;
  int value;

  // One thread of each block calls this, and both get the first block's number. The first block
  // does not wait, so the caller must know that the last number has been read.
  __device__ __forceinline__ int broadcast(int number, uint32_t parity) {
    if (rank_in_cluster() == 1) return wait(arrived, parity), *static_cast<volatile int*>(&value);
    asm volatile(
        "mbarrier.arrive.expect_tx.shared::cluster.b64 _, [%2], 4;\n"
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];" ::"r"(
            in_block(1, &value)),
        "r"(number), "r"(in_block(1, &arrived))
        : "memory");
    return number;
  }
};

}  // namespace paddle_moe::sm90
