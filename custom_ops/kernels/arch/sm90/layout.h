// The sizes that Hopper's instructions fix, for host and device code.
#pragma once

namespace paddle_moe::sm90 {

constexpr int kGroupThreads = 128;  // a warpgroup

// Every operand in shared memory is made of lines of 128 bytes, with the 128-byte swizzle. A line
// holds 64 elements of two bytes, and a box is 64 lines.
constexpr int kElementBytes = 2;
constexpr int kLine = 64;
constexpr int kLineBytes = kLine * kElementBytes;
constexpr int kBoxBytes = kLine * kLineBytes;
using Line = unsigned char[kLineBytes];

// The sizes of wgmma's N that wgmma.cuh provides.
constexpr int kMmaNStep = 16;
constexpr int kMostMmaN = 192;

}  // namespace paddle_moe::sm90
