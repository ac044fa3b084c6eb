// The kernels of one build. See vector.h for what the including file declares first.
#pragma once

#include "cpu/blocked/depthwise.h"
#include "cpu/blocked/direct.h"
#include "cpu/blocked/pass_loops.h"
#include "cpu/blocked/winograd.h"

namespace convfind::BUILD {

template <class Params, void (*Function)(const Params&, int)>
void untyped(const void* params, int threads) {
  Function(*static_cast<const Params*>(params), threads);
}

constexpr NamedKernel kKernels[] = {
    {"blocked_depthwise", {untyped<BlockedParams, depthwise>, sizeof(BlockedParams)}},
    {"blocked_direct", {untyped<BlockedParams, direct>, sizeof(BlockedParams)}},
    {"blocked_winograd2", {untyped<BlockedParams, winograd<2>>, sizeof(BlockedParams)}},
    {"blocked_winograd4", {untyped<BlockedParams, winograd<4>>, sizeof(BlockedParams)}},
};

}  // namespace convfind::BUILD
