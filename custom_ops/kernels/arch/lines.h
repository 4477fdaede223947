// How operands lie in shared memory, for wgmma and for ldmatrix alike.
#pragma once

namespace paddle_moe {

// Every operand in shared memory is made of lines of 128 bytes, with the 128-byte swizzle. A line
// holds 64 elements of two bytes, and a box is 64 lines.
constexpr int kElementBytes = 2;
constexpr int kLine = 64;
constexpr int kLineBytes = kLine * kElementBytes;
constexpr int kBoxBytes = kLine * kLineBytes;
using Line = unsigned char[kLineBytes];

}  // namespace paddle_moe
