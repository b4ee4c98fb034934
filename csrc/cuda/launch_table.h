// Launch shapes by row size, for a GPU that `fused-ce tune` has not measured.
// Measured on: no GPU yet. These give each thread at least four 16-byte vectors.
#pragma once

#include "cuda/kernels.h"

namespace fused_ce::cuda {

// clang-format off
constexpr Tuning kLaunchTable[] = {
    // row bytes up to, threads per row (forward, backward, two-pass), two-pass shared KiB per block
    {       64,    1,    4,    4,   0},
    {      128,    2,    8,    8,   0},
    {      512,    8,    8,    8,   0},
    {     2048,   32,   32,   32,   0},
    {     8192,   64,  128,  128,   8},
    {    32768,  128,  256,  256,  32},
    {    73728,  256,  512,  256,  72},
    {   106496,  256,  512,  512, 104},
    {   262144,  512,  512, 1024, 224},
    {kAnyBytes,  512,  512, 1024, 224},
};
// clang-format on

}  // namespace fused_ce::cuda
